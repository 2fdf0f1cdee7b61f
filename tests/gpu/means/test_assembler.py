import subprocess
import sys
from pathlib import Path

import assembler
import probe
import pytest
import scalar_probes
import warp_probes
from driver_api import HEADER

# Nothing here needs the stand-in, but a machine with a card need not have ptxas.
pytestmark = pytest.mark.standin

GOOD = HEADER + probe.entry("kernel", "st.global.u32 [out], thread;")
BAD = GOOD.replace("st.global.u32", "st.global.u33")


def hungry(limit: int) -> str:
    """A kernel that holds 64 values at once, in at most `limit` registers."""
    loads = "".join(f"ld.volatile.global.u32 v{i}, [in+{4 * i}];" for i in range(64))
    stores = "".join(f"st.volatile.global.u32 [out], v{i};" for i in range(64))
    text = probe.entry("kernel", f".reg .b32 v<64>; {loads} {stores}")
    return HEADER + text.replace("outputs) {", f"outputs) .maxnreg {limit} {{")


@pytest.fixture
def empty_cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(assembler, "CACHE", tmp_path / "cache")


@pytest.mark.usefixtures("empty_cache")
def test_a_spill_is_an_error() -> None:
    assembler.check(hungry(128))
    with pytest.raises(assembler.AssemblyError, match="spills registers on sm_80"):
        assembler.check(hungry(32))


@pytest.mark.usefixtures("empty_cache")
def test_only_passes_are_remembered(monkeypatch: pytest.MonkeyPatch) -> None:
    for _ in range(2):
        with pytest.raises(assembler.AssemblyError, match="does not assemble"):
            assembler.check(BAD)
    assembler.check(GOOD)
    monkeypatch.delattr(assembler, "_assemble")
    assembler.check(GOOD)


def test_the_command_names_the_module_that_fails(tmp_path: Path) -> None:
    def run() -> subprocess.CompletedProcess[str]:
        command = [sys.executable, assembler.__file__, tmp_path]
        return subprocess.run(command, capture_output=True, text=True)

    assert "holds no PTX" in run().stderr
    (tmp_path / "good.ptx").write_text(GOOD)
    assert run().returncode == 0
    (tmp_path / "bad.ptx").write_text(BAD)
    result = run()
    assert result.returncode == 1
    assert "bad.ptx" in result.stderr and "good.ptx" not in result.stderr


def test_every_probe_is_valid_ptx() -> None:
    probes = [*scalar_probes.probes(), *warp_probes.probes()]
    entries = [probe.entry(f"probe{index}", subject.body) for index, subject in enumerate(probes)]
    assembler.check(HEADER + "".join(entries), ["sm_80"])
