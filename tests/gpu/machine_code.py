"""What ptxas makes of a kernel, as nvdisasm shows it."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import assembler

_MATRIX = ("HMMA", "IMMA", "QMMA", "HGMMA", "IGMMA", "QGMMA")
_LINE = re.compile(r"^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+ )?([A-Z0-9_]+)([^;]*);", re.M)


@dataclass(frozen=True)
class MachineCode:
    registers: int
    spilled_bytes: int
    is_serialized: bool
    """Whether ptxas has each wgmma waited for at once."""
    main_loop: Counter[str]
    """The instructions of the innermost loop with the most matrix instructions, if any has one."""

    @property
    def matrix_instructions(self) -> int:
        return sum(self.main_loop[name] for name in _MATRIX)


def _main_loop(listing: str) -> Counter[str]:
    """Blocks that a forward branch may skip, such as attention's masks, are left out unless they
    multiply or copy."""
    names: list[str] = []
    labels: dict[str, int] = {}
    branches = []
    for label, name, rest in _LINE.findall(listing):
        if label:
            labels[label] = len(names)
            continue
        if name == "BRA":
            branches.append((len(names), re.search(r"\.L_x_\d+", rest)[0]))
        names.append(name)
    jumps = [(position, labels[label]) for position, label in branches]
    loops = [range(target, position + 1) for position, target in jumps if target <= position]
    loop = max(loops, key=lambda x: (sum(names[i] in _MATRIX for i in x), -len(x)), default=())
    if not any(names[i] in _MATRIX for i in loop):
        return Counter()
    skipped = [
        range(position + 1, target)
        for position, target in jumps
        if position in loop and target in loop
    ]
    rare = {i for x in skipped if not any(names[j] in (*_MATRIX, "LDGSTS") for j in x) for i in x}
    return Counter(names[i] for i in loop if i not in rare and names[i] != "NOP")


def assemble(ptx: str, capability: int) -> MachineCode:
    architecture = f"sm_{capability}" + "a" * (f".target sm_{capability}a" in ptx)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [
            assembler.find_ptxas(),
            "-v",
            f"-arch={architecture}",
            "kernel.ptx",
            "-o",
            "code",
        ]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
        listing = ""
        if "mma" in ptx:
            nvdisasm = assembler.find_in_package("triton", "backends/nvidia/bin/nvdisasm")
            listing = subprocess.check_output([nvdisasm, "-c", "code"], cwd=folder, text=True)
    return MachineCode(
        int(re.search(r"Used (\d+) registers", log)[1]),
        sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
        "Performance Loss" in log,
        _main_loop(listing),
    )
