#!/usr/bin/env bash
# Usage: tidy.sh BIN FILE
# Runs BIN/clang-tidy on one file. The findings are printed in one piece, so that parallel runs
# do not mix, and without the count of those that were suppressed in other projects' headers.
set -u

# The compile commands are GCC's, and may hold options that Clang does not know.
if ! findings=$("$1/clang-tidy" -p build --quiet --extra-arg=-Wno-unknown-warning-option \
  --extra-arg=-Wno-ignored-optimization-argument --extra-arg=-Wno-error "$2" 2>&1); then
  grep -Ev '^[0-9]+ warnings? generated\.$' <<<"$findings" >&2
  exit 1
fi
