#!/bin/sh
# Usage: build-wheel.sh BIN ARCHITECTURE PYTHON_RELEASE...
# Leaves in dist/ a wheel for each release of Python, which runs wherever glibc is 2.28 or later.
# That for 3.12 has the stable ABI, and so serves the later releases too.
set -eu

bin=$1 architecture=$2
shift 2
# The one that the measurements were taken with.
llvm=19
libraries=$(scripts/fetch-tool.sh "$architecture")/lib

rm -f dist/*_"$architecture".whl
for release; do
  python=$(scripts/fetch-tool.sh "python-$release-$(uname -m)")/bin/python
  "$bin/uv" pip install --quiet --python "$python" --group backend
  scripts/build-with-toolchain.sh "$bin" "$architecture" $llvm "$python"
  # This bundles the libraries that not every system has, and fails if the tag would not be true.
  PATH=$bin:$PATH AUDITWHEEL_LD_LIBRARY_PATH=$libraries auditwheel repair --wheel-dir dist \
    --plat "manylinux_2_28_$architecture" --only-plat "build-wheel-$architecture"/unrepaired/*.whl
done
