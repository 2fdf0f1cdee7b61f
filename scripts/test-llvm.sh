#!/bin/sh
# Usage: test-llvm.sh JOBS LLVM...
# Runs the C++ tests of all that generates code, with each of those releases of LLVM.
set -eu

jobs=$1 host=$(uname -m)
shift
# A wheel's objects serve, but for those that depend on LLVM.
folder=build-wheel-$host
toolchain=$(scripts/fetch-tool.sh "$host")
if command -v ccache >/dev/null; then export CMAKE_CXX_COMPILER_LAUNCHER=ccache; fi

for release; do
  llvm=$(scripts/fetch-tool.sh "llvm-$release")
  rm -f "$folder/CMakeCache.txt"
  cmake -B "$folder" -G Ninja --log-level=WARNING --toolchain cmake/manylinux.cmake \
    -DVITRIFY_TOOLCHAIN="$toolchain" -DLLVM_CONFIG="$llvm/bin/llvm-config" \
    -DVITRIFY_PYTHON=OFF -DVITRIFY_NATIVE=OFF -DVITRIFY_TESTS=ON
  cmake --build "$folder" --parallel "$jobs" --target cpu_test cuda_test compiler_test
  ctest --test-dir "$folder" --parallel "$jobs" --output-on-failure --no-tests=error \
    --tests-regex '^(cpu|cuda|compiler)$'
done
