#!/bin/sh
# Usage: test-lowest.sh BIN LLVM [PYTEST ARGUMENTS]
# Builds and tests the package on the oldest Python, with the lowest release that pyproject.toml
# allows of each thing that a user installs or builds with.
set -eu

bin=$1 llvm=$2 host=$(uname -m)
shift 2
folder=build/lowest
python=$PWD/$folder/bin/python
release=$(sed -n 's/^requires-python = ">=\(.*\)"$/\1/p' pyproject.toml)
install() { "$bin/uv" pip install --quiet --python "$python" "$@"; }

oldest_python=$(scripts/fetch-tool.sh "python-$release-$host")/bin/python
"$bin/uv" venv --quiet --clear --python "$oldest_python" $folder
install --compile-bytecode --resolution lowest-direct --group backend \
  --requirements pyproject.toml --extra torch --extra ray --extra chart
# Ray Serve 2.51 fails with protobuf 7, which it does not rule out.
install 'protobuf<7'
# What only the tests need must not move those.
"$bin/uv" pip freeze --quiet --python "$python" >$folder/held.txt
install --constraints $folder/held.txt hypothesis ml-dtypes pytest safetensors xxhash

scripts/build-with-toolchain.sh "$bin" "$host" "$llvm" "$python"
install --no-deps "build-wheel-$host"/unrepaired/*.whl

# The tests take the package that was installed, and not the source tree's.
set -- -o pythonpath=. "$@"
scripts/test-core.sh "$python" tests/python/deploy/test_batching.py \
  tests/python/deploy/test_formats.py tests/python/test_sweep.py "$@"
"$python" -m pytest --slow tests/python/deploy/test_ray.py "$@"
