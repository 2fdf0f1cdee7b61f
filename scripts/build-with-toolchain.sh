#!/bin/sh
# Usage: build-with-toolchain.sh BIN ARCHITECTURE LLVM PYTHON
# Builds the package for glibc 2.28, with that release of LLVM and the build backend that PYTHON has
# installed. Leaves one wheel in build-wheel-ARCHITECTURE/unrepaired, which still needs the
# toolchain's libraries. Between calls, only what depends on LLVM or on Python is compiled again.
set -eu

bin=$1 architecture=$2 llvm=$3 python=$4
folder=build-wheel-$architecture
toolchain=$(scripts/fetch-tool.sh "$architecture")

if [ "$architecture" = "$(uname -m)" ]; then
  llvm_config=$(scripts/fetch-tool.sh "llvm-$llvm")/bin/llvm-config
else
  llvm_config=$toolchain/debian/usr/lib/llvm-$llvm/bin/llvm-config
  if [ ! -x "$llvm_config" ]; then
    echo "A wheel for another architecture is built on Debian 12, with llvm-$llvm-dev installed." >&2
    exit 1
  fi
  # This machine's Python runs the build. Its headers hold for both architectures, but not its names.
  tag=$("$python" -c 'import sys; print(sys.implementation.cache_tag)')
  export _PYTHON_HOST_PLATFORM="linux-$architecture"
  export SETUPTOOLS_EXT_SUFFIX=".$tag-$architecture-linux-gnu.so"
fi
if command -v ccache >/dev/null; then export CMAKE_CXX_COMPILER_LAUNCHER=ccache; fi

# CMake would remember the last Python and LLVM. The backend would see that it is another Python's,
# and delete every object.
rm -rf "$folder/unrepaired" "$folder/CMakeCache.txt" "$folder/.skbuild-info.json"
# nanobind's stable ABI starts at 3.12, unless the C++ library is shared. Earlier Pythons ignore it.
"$bin/uv" build --wheel --python "$python" --no-build-isolation -o "$folder/unrepaired" \
  -C wheel.py-api=cp312 -C build-dir="$folder" \
  -C cmake.define.CMAKE_TOOLCHAIN_FILE="$PWD/cmake/manylinux.cmake" \
  -C cmake.define.VITRIFY_TOOLCHAIN="$toolchain" -C cmake.define.LLVM_CONFIG="$llvm_config"
