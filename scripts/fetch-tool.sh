#!/bin/sh
# Usage: fetch-tool.sh NAME
# Fetches one of the tools with which wheels are built and tested, unless it is there, and prints its
# folder. That lies in TOOLCHAINS, or else in build/toolchains. Nothing is installed on the machine.
#
#   x86_64, aarch64         a compiler for that architecture, glibc 2.28, and the libraries
#   llvm-19                 that release of LLVM
#   python-3.12-aarch64     that Python, for that architecture
set -eu

name=$1 scripts=$(dirname "$0")
folder=$(realpath -m "${TOOLCHAINS:-$scripts/../build/toolchains}/$name")

platform() { if [ "$1" = x86_64 ]; then echo linux-64; else echo "linux-$1"; fi; }

from_conda_forge() {
  if ! command -v micromamba >/dev/null; then
    printf '%s\n' "" "'$name' comes from conda-forge, through micromamba, which is not on PATH. It is" \
      "one file, and needs no setting up. Get it as this page says, and run make again:" "" \
      "    https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html" ""
    exit 1
  fi
  echo "Fetching $name into $folder"
  rm -rf "$folder"
  micromamba create --yes --prefix "$folder" --override-channels --channel conda-forge "$@"
}

fetch() {
  case $name in
  x86_64 | aarch64)
    # The GCC that conda-forge's LLVM was built with, so that its C++ library has all that LLVM calls.
    set -- "gxx_impl_$(platform "$name")=14" "sysroot_$(platform "$name")=2.28"
    if [ "$name" = "$(uname -m)" ]; then
      from_conda_forge "$@" fmt=11 nlohmann_json=3 xxhash pcre2 libutf8proc zlib zstd gtest gmock
    elif [ "$name" = aarch64 ]; then
      # The same libraries as `make test-emulated` tests.
      from_conda_forge "$@"
      "$scripts/fetch-arm-libraries.sh" "$folder/debian"
    else
      echo "A wheel for x86-64 is built on x86-64."
      exit 1
    fi
    ;;
  llvm-*) from_conda_forge "llvmdev=${name#llvm-}" ;;
  python-*-*)
    release=${name#python-}
    # NumPy's wheels need the other two. This is the glibc that the tests then run it with.
    CONDA_OVERRIDE_GLIBC=2.28 from_conda_forge --platform "$(platform "${release#*-}")" --no-pyc \
      "python=${release%-*}" libstdcxx libzlib
    ;;
  *)
    echo "No tool is named '$name'."
    exit 1
    ;;
  esac
  touch "$folder/fetched"
}

if [ ! -e "$folder/fetched" ]; then fetch >&2; fi
echo "$folder"
