#!/bin/sh
# Usage: build-wheel.sh BIN ARCHITECTURE PYTHON_RELEASE...
# Leaves in dist/ a wheel for each release of Python, which runs wherever glibc is 2.28 or later.
# That for 3.12 has the stable ABI, and so serves the later releases too.
set -eu

bin=$1 architecture=$2
shift 2
# The one that the measurements were taken with.
llvm=19
folder=build-wheel-$architecture
libraries=$(scripts/fetch-tool.sh "$architecture")/lib

mkdir -p dist
rm -f dist/*_"$architecture".whl
for release; do
  python=$(scripts/fetch-tool.sh "python-$release-$(uname -m)")/bin/python
  "$bin/uv" pip install --quiet --python "$python" --group backend
  scripts/build-with-toolchain.sh "$bin" "$architecture" $llvm "$python"
  # This bundles the libraries that not every system has, and finds the lowest tag that is true. It
  # cannot be asked for a tag of another architecture.
  rm -rf "$folder/repaired"
  PATH=$bin:$PATH AUDITWHEEL_LD_LIBRARY_PATH=$libraries \
    auditwheel repair --only-plat --wheel-dir "$folder/repaired" "$folder"/unrepaired/*.whl
  repaired=$(echo "$folder"/repaired/*.whl)
  case $repaired in
  *manylinux_2_1[0-9]_* | *manylinux_2_2[0-8]_*) ;;
  *)
    echo "$repaired needs a later glibc than 2.28." >&2
    exit 1
    ;;
  esac
  # No earlier glibc has been tried.
  "$bin/wheel" tags --remove --platform-tag "manylinux_2_28_$architecture" "$repaired"
  mv "$folder"/repaired/*.whl dist
done
