#!/bin/sh
# Usage: fuzz.sh BUILD SECONDS [SUBJECT]...
# Runs libFuzzer on each subject of tests/fuzz/subjects.cpp for so long. BUILD/fuzz keeps each
# corpus for the next run, and any input that breaks a promise.
set -eu

build=$1 seconds=$2
shift 2
[ $# -gt 0 ] || set -- npy safetensors archive program

# Most mutations leave most kernels as they were.
export VITRIFY_CACHE_DIR="$build/fuzz/cache"
for subject; do
  "$build/tests/fuzz/fuzzer" --subject="$subject" --seeds="$build/fuzz/$subject" \
    -dict=tests/fuzz/words.dict -max_len=16384 -max_total_time="$seconds" -timeout=60 \
    -artifact_prefix="$build/fuzz/$subject-" -print_final_stats=1 "$build/fuzz/$subject"
done
