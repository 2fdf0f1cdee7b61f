#!/bin/sh
# Usage: test-standin.sh PYTHON [PYTEST ARGUMENTS]
# Runs the tests of the CUDA target with no card: on the stand-in for CUDA's libraries, which
# interprets each kernel. Then ptxas assembles every kernel that they loaded.
set -eu

python=$1
shift
modules=$(mktemp -d)
trap 'rm -rf "$modules"' EXIT
# pytest's status 5 says that the arguments chose no test here.
STANDIN_MODULES=$modules LD_PRELOAD=$PWD/build/standin/libcuda.so.1 \
  "$python" -m pytest -o testpaths=tests/gpu "$@" || [ $? = 5 ]
[ -z "$(ls "$modules")" ] || "$python" tests/gpu/assembler.py "$modules"
