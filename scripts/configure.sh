#!/bin/sh
# Usage: configure.sh PYTHON
# Configures build/ for development, with ccache and mold where they work.
set -eu

set -- -DPython_EXECUTABLE="$1" -DVITRIFY_PYTHON=ON -DVITRIFY_TESTS=ON -DVITRIFY_WERROR=ON
if command -v ccache >/dev/null; then
  set -- "$@" -DCMAKE_CXX_COMPILER_LAUNCHER=ccache
fi
if "${CXX:-c++}" -fuse-ld=mold -Wl,--version >/dev/null 2>&1; then
  for kind in EXE MODULE SHARED; do
    set -- "$@" "-DCMAKE_${kind}_LINKER_FLAGS=-fuse-ld=mold"
  done
fi
exec cmake -B build -G Ninja --log-level=WARNING "$@"
