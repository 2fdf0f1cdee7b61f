"""Runs a script or `-m module` with eager PyTorch working on the preloaded stand-in."""

import runpy
import sys

import eager_on_host

eager_on_host.install()
sys.path.insert(0, "")
is_module = sys.argv[1] == "-m"
del sys.argv[: 1 + is_module]
(runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
