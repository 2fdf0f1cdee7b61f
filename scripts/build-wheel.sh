#!/bin/sh
# Usage: build-wheel.sh BIN
# Leaves one wheel in dist/, for the Python in BIN and this system's C library or a later one.
set -eu

bin=$1
# ccache shares objects with build/ only from a folder at the same depth, with the same command.
folder=build-wheel
export CXX="${CXX:-c++}"
set -- -C build-dir=$folder -C cmake.define.VITRIFY_WERROR=ON
if command -v ccache >/dev/null; then
  set -- "$@" -C cmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache
fi

rm -rf dist $folder/unrepaired
"$bin/uv" build --wheel --python "$bin/python" --no-build-isolation -o $folder/unrepaired "$@"
# This bundles the libraries that not every system has, and finds the manylinux tag.
PATH=$bin:$PATH auditwheel repair --wheel-dir dist $folder/unrepaired/*.whl
