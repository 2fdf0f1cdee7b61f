#!/bin/sh
# Usage: configure-other.sh FOLDER TOOLCHAIN
# Configures a further build of the C++ parts and their tests, with another toolchain file.
set -eu

if command -v ccache >/dev/null; then export CMAKE_CXX_COMPILER_LAUNCHER=ccache; fi
exec cmake -B "$1" -G Ninja --log-level=WARNING --toolchain "$2" \
  -DVITRIFY_PYTHON=OFF -DVITRIFY_TESTS=ON
