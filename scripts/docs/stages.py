"""The dumps in docs/architecture.md: excerpts of what the compiler prints for its example."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from scripts.docs.regions import ROOT, Regions, fenced

PAGE = "docs/architecture.md"

FOLLOW_VERSIONS = {"versions", "captured", "avx2", "avx2 epilogue", "ptx"}
"""The regions that another release of PyTorch or of LLVM may change."""

_ENVIRONMENT = {"VITRIFY_ISA": "avx2", "VITRIFY_CORES": "2", "VITRIFY_CACHE_MB": "0"}
"""The example fits any processor's caches, so nothing else of the machine shows in its plan."""

_PTX_STEPS = (
    r"cp\.async\.c[ag]",
    r"cp\.async\.commit",
    r"cp\.async\.wait",
    r"bar\.sync",
    "ldmatrix",
    r"mma\.",
    r"st\.global",
)
"""In the order that a slice of K meets them, which is not that of LLVM's blocks."""

_CUT = "..."


def has_avx2() -> bool:
    """`VITRIFY_ISA` is only a ceiling."""
    return "avx2" in Path("/proc/cpuinfo").read_text().split()


def _position(lines: list[str], pattern: str) -> int:
    for position, line in enumerate(lines):
        if re.search(pattern, line):
            return position
    raise LookupError(f"no line matches {pattern!r} in:\n" + "\n".join(lines))


def _from(text: str, pattern: str) -> str:
    lines = text.splitlines()
    return "\n".join([_CUT, *lines[_position(lines, pattern) :]])


def _only(text: str, pattern: str) -> str:
    marked = (line if re.search(pattern, line) else _CUT for line in text.splitlines())
    return re.sub(r"(\n\.\.\.)+", "\n...", "\n" + "\n".join(marked))[1:]


def _calls(captured: str) -> str:
    """Without the types, and the assignments that free values."""
    calls = re.findall(r'^ +(\w+)(?:: ".*?")? = (.*?)(?:;.*)?$', captured, re.MULTILINE)
    return "\n".join(f"{name} = {call.removeprefix('torch.ops.')}" for name, call in calls)


def _product(assembly: str) -> list[str]:
    """The lines of the kernel that multiplies. Each kernel's code follows its own text."""
    kernels = re.split(r"^(?=loops\b|tile of )", assembly, flags=re.MULTILINE)
    (product,) = (kernel for kernel in kernels if kernel.startswith("tile of "))
    return product.expandtabs(4).splitlines()


def _first_step(lines: list[str]) -> str:
    """One step of the innermost loop. Empty inline assembly keeps the steps in order."""
    first = _position(lines, "vfmadd")
    label = first - _position(lines[first::-1], r"^\.LBB")
    return "\n".join([*lines[label : first + _position(lines[first:], "#APP")], f"    {_CUT}"])


def _epilogue(lines: list[str]) -> str:
    add = _position(lines, "vaddps")
    return "\n".join([*lines[add : _position(lines, "vextractf128")], f"    {_CUT}"])


def _ptx(lines: list[str]) -> str:
    return f"\n{_CUT}\n".join(lines[_position(lines, step)].strip() for step in _PTX_STEPS)


def describe() -> Regions:
    if not has_avx2():
        raise RuntimeError("the dumps are of AVX2, which this processor lacks")
    command = [sys.executable, "-m", "scripts.docs.dump"]
    paths = [str(ROOT / "python"), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the example of {PAGE} failed:\n{done.stderr}")
    dumps = json.loads(done.stdout)
    cpu, cuda = dumps["cpu"], dumps["cuda"]
    texts = {
        "captured": _calls(cpu["captured"]),
        "input": cpu["input"].strip(),
        "fold_scales": _from(cpu["fold_scales"], r"\[32, 16, 3, 3\] = broadcast"),
        "algorithms": _from(cpu["algorithms"], r"permute\(%1,"),
        "hoist": _only(cpu["hoist"], r"input\([67]\)|panel_matmul|\(%6,"),
        "plan": cpu["plan"].strip(),
        "avx2": _first_step(_product(cpu["assembly"])),
        "avx2 epilogue": _epilogue(_product(cpu["assembly"])),
        "cuda algorithms": _only(cuda["hoist"], r"input\([67]\)|\(%1,|gemm"),
        "cuda plan": cuda["plan"].strip(),
        "ptx": _ptx(_product(cuda["assembly"])),
    }
    regions = {name: fenced("text", text) for name, text in texts.items()}
    regions["versions"] = f"These are from PyTorch {dumps['torch']} and LLVM {dumps['llvm']}."
    return {(PAGE, name): text for name, text in regions.items()}
