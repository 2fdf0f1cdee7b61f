#!/bin/sh
# Usage: install-python-packages.sh PYTHON VENV EXTRA
# Makes the virtual environment if need be, installs one extra of pyproject.toml into it, and
# lets it import this source tree.
set -eu

python=$1 venv=$2 extra=$3

fail() {
  printf '%s\n' "" "$@" "" >&2
  exit 1
}

if [ ! -x "$venv/bin/uv" ]; then
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    fail "Vitrify needs Python 3.10 or later, which '$python' is not. Name one that is:" "" \
      "    make PYTHON=python3.12"
  "$python" -m venv "$venv" ||
    fail "No virtual environment could be made. Type this, and run make again:" "" \
      "    sudo apt-get install python3-venv"
  "$venv/bin/python" -m pip install --quiet uv ||
    fail "uv could not be fetched. Check the network, type this, and run make again:" "" \
      "    $venv/bin/python -m pip install uv"
fi

install() {
  "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" "$@" ||
    fail "Some Python packages could not be installed. Check the network, type this, and run" \
      "make again:" "" "    $venv/bin/uv pip install --python $venv/bin/python $*"
}

echo "Installing the Python packages for '$extra' into $venv"
# Where Python may not write bytecode itself, every import of PyTorch would compile it anew.
install --compile-bytecode --requirements pyproject.toml --extra "$extra"

# Only the metadata is installed, for the backend's entry point: make builds the extension, and
# the code is imported from where it lies. The path is relative so that the tree can move.
install --no-deps --config-setting wheel.cmake=false --config-setting wheel.exclude=vitrify/ .
"$venv/bin/python" -c 'import os, pathlib, sysconfig
site = pathlib.Path(sysconfig.get_path("purelib"))
(site / "vitrify.pth").write_text(os.path.relpath("python", site) + "\n")'
