"""Assembles PTX with NVIDIA's ptxas for each supported card, and objects to errors and spills.

Usage: python assembler.py FOLDER
"""

from __future__ import annotations

import argparse
import functools
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ARCHITECTURES = ("sm_80", "sm_89", "sm_90", "sm_120")
# Holds an empty file for each module and architecture that has passed.
CACHE = Path(__file__).resolve().parents[2] / "build" / "assembled"


class AssemblyError(Exception):
    pass


def find_in_package(package: str, pattern: str) -> Path | None:
    """A file of an installed package, which is not imported."""
    specification = importlib.util.find_spec(package)
    for folder in (specification and specification.submodule_search_locations) or ():
        if found := sorted(Path(folder).glob(pattern)):
            return found[-1]
    return None


@functools.cache
def find_ptxas() -> Path:
    found = (
        find_in_package("nvidia", "*/bin/ptxas")
        or find_in_package("triton", "backends/nvidia/bin/ptxas")
        or shutil.which("ptxas")
    )
    if not found:
        raise FileNotFoundError("there is no ptxas: install nvidia-cuda-nvcc or triton")
    return Path(found)


@functools.cache
def _version() -> str:
    return subprocess.check_output([find_ptxas(), "--version"], text=True)


def _assemble(ptx: str, architecture: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "module.ptx").write_text(ptx)
        command = [find_ptxas(), "--verbose", f"--gpu-name={architecture}", "module.ptx"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    log = (result.stdout + result.stderr).strip()
    if result.returncode != 0:
        raise AssemblyError(f"does not assemble for {architecture}:\n{log}")
    if re.search(r"\b[1-9]\d* bytes spill", log):
        raise AssemblyError(f"spills registers on {architecture}:\n{log}")
    if "Performance Loss" in log:
        raise AssemblyError(f"ptxas makes its products wait on {architecture}:\n{log}")


def _suitable(ptx: str, architectures: Sequence[str]) -> list[str]:
    """Those on which the module's own target runs."""
    number, specific = re.search(r"\.target sm_(\d+)(a?)", ptx).groups()
    if specific:
        return [f"sm_{number}a"]
    later = [each for each in architectures if int(each[3:]) >= int(number)]
    # Hopper never gets Ada's instruction for fp8.
    return [each for each in later if (number, each) != ("89", "sm_90")]


def check(ptx: str, architectures: Sequence[str] = ARCHITECTURES) -> None:
    """Raises AssemblyError unless the module assembles for each architecture without spilling."""
    if ".target sm_90\n" in ptx:
        # Older cards get much the same kernel, which does not start early.
        older = re.sub(r"griddepcontrol\.\w+;", "", ptx).replace(".target sm_90", ".target sm_80")
        check(older, [each for each in architectures if int(each[3:]) < 90])
    key = hashlib.sha256((_version() + ptx).encode()).hexdigest()[:32]
    for architecture in _suitable(ptx, architectures):
        passed = CACHE / f"{key}.{architecture}"
        if not passed.exists():
            _assemble(ptx, architecture)
            CACHE.mkdir(parents=True, exist_ok=True)
            passed.touch()


def check_folder(folder: Path | str, architectures: Sequence[str] = ARCHITECTURES) -> int:
    """Checks every .ptx file, reports all that fail, and returns how many there are."""
    paths = sorted(path for path in Path(folder).iterdir() if path.suffix == ".ptx")

    def failure_of(path: Path) -> str:
        try:
            check(path.read_text(), architectures)
        except AssemblyError as error:
            return f"{path} {error}"
        return ""

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(filter(None, pool.map(failure_of, paths)))
    if failures:
        raise AssemblyError("\n\n".join(failures))
    return len(paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    try:
        count = check_folder(folder)
    except (AssemblyError, OSError) as error:
        sys.exit(str(error))
    if count == 0:
        sys.exit(f"{folder} holds no PTX")
    print(f"{count} modules assemble for {', '.join(ARCHITECTURES)} without spilling")


if __name__ == "__main__":
    main()
