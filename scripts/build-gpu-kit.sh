#!/bin/sh
# Usage: build-gpu-kit.sh BIN
# Packs Vitrify, built for Python 3.12, and all that tests it on a card into build/gpu-kit.
set -eu

bin=$1 kit=build/gpu-kit contents=build-kit/contents most_megabytes=50
python=$("$bin/uv" python find 3.12 2>/dev/null) || {
  echo "The kit is for Python 3.12, and none is on PATH. One way to get it:" >&2
  echo "    micromamba create -p build/python3.12 -c conda-forge python=3.12" >&2
  echo "    PATH=\$PWD/build/python3.12/bin:\$PATH make gpu-kit" >&2
  exit 1
}

rm -rf $kit $contents
mkdir -p $kit $contents/site $contents/tests $contents/build
cmake -B build-kit -G Ninja --log-level=WARNING -DPython_EXECUTABLE="$python" \
  -Dnanobind_ROOT="$("$bin/python" -m nanobind --cmake_dir)" -DVITRIFY_NATIVE=ON -DVITRIFY_WERROR=ON \
  -DVITRIFY_EXTENSION_FOLDER="$PWD/$contents/site/vitrify" \
  -DCMAKE_CXX_COMPILER_LAUNCHER="$(command -v ccache || true)"
cmake --build build-kit --target _core vitrify vitrify-run
cp build-kit/libvitrify.so build-kit/vitrify-run $contents/build
strip $contents/site/vitrify/_core.* $contents/build/*

# That machine has PyTorch, NumPy, timm and transformers, and can fetch nothing.
install() { "$bin/uv" pip install --quiet --python "$python" --target $contents/site "$@"; }
install pytest pytest-xdist rich expecttest importlib-metadata requests
install --no-deps diffusers
install --no-deps --config-setting wheel.cmake=false --config-setting wheel.exclude=vitrify/ .
tar c --exclude='*.so' -C python vitrify | tar x -C $contents/site
cp -r tests/conftest.py tests/formats tests/gpu tests/python $contents/tests
cp -r benchmarks pyproject.toml $contents
tar cf $kit/contents.tar.xz --use-compress-program='xz -0 -T0' --exclude=__pycache__ -C $contents .
cp scripts/run-gpu-kit.sh $kit/run

size=$(du -sm $kit | cut -f 1)
echo "$kit takes $size MB. On a machine with a GPU, run $kit/run."
[ "$size" -lt $most_megabytes ]
