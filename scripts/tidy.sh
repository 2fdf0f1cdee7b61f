#!/usr/bin/env bash
# Usage: tidy.sh BIN FILE
# Runs BIN/clang-tidy on one file, unless the same input has passed before. Each pass leaves a stamp
# in TIDY_CACHE_DIR, by default build/tidy, which several checkouts may share.
set -u -o pipefail

bin=$1 file=$2 stamps=${TIDY_CACHE_DIR:-build/tidy}

# Prints the build's command for the file, without its output.
compile_command() {
  "$bin/python" -c 'import json, os, re, sys
for entry in json.load(open("build/compile_commands.json")):
    if entry["file"] == os.path.abspath(sys.argv[1]):
        print(re.sub(r" -o \S+", "", entry["command"]))
        sys.exit()
sys.exit(1)' "$file"
}

# Prints all that decides the findings, with no mention of where this checkout is. The files are
# hashed as they are: preprocessing would drop their NOLINT comments and their macros.
describe_input() {
  local command
  command=$(compile_command) || return
  {
    echo "$command"
    "$bin/clang-tidy" --version | grep version &&
      cat .clang-tidy "$0" &&
      (cd build && eval "$command -M" | sed '1s/^[^:]*://; s/\\$//' | xargs sha256sum)
  } | sed "s|$(pwd -P)/||g"
}

key=$(describe_input 2>/dev/null | sha256sum | cut -d ' ' -f 1) || key=
if [[ -n $key && -e $stamps/$key ]]; then exit 0; fi

# The compile commands are GCC's, and may hold options that Clang does not know. The findings are
# printed in one piece, so that parallel runs do not mix, and without the count of those that were
# suppressed in other projects' headers.
if ! findings=$("$bin/clang-tidy" -p build --quiet --extra-arg=-Wno-unknown-warning-option \
  --extra-arg=-Wno-ignored-optimization-argument --extra-arg=-Wno-error "$file" 2>&1); then
  grep -Ev '^[0-9]+ warnings? generated\.$' <<<"$findings" >&2
  exit 1
fi

# A file that was edited meanwhile has not been checked as it was described.
if [[ $(describe_input 2>/dev/null | sha256sum) == "$key  -" ]]; then
  mkdir -p "$stamps" && touch "$stamps/$key"
fi
exit 0
