"""What the machine is, and the most that it can do."""

import json
import os
import platform
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Peaks:
    vector_bits: int
    gflops: float
    read_gb_per_second: float


def measure_peaks(threads: int) -> Peaks | str:
    """Builds probe.cpp for this processor and runs it. A string says why that failed."""
    source = Path(__file__).with_name("probe.cpp")
    compiler = os.environ.get("CXX", "c++")
    flags = ["-std=c++20", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
    with tempfile.TemporaryDirectory() as folder:
        probe = Path(folder, "probe")
        try:
            subprocess.run([compiler, *flags, source, "-o", probe], check=True)
            return Peaks(**json.loads(subprocess.check_output([probe, str(threads)])))
        except (OSError, subprocess.CalledProcessError) as error:
            return f"the probe could not be built or run: {error}"


def _proc_field(file: str, name: str) -> str:
    for line in Path("/proc", file).read_text().splitlines():
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value.strip()
    return ""


def _proc_bytes(file: str, name: str) -> int:
    return int(_proc_field(file, name).removesuffix("kB")) * 1024


def processor() -> str:
    return _proc_field("cpuinfo", "model name") or platform.machine()


def available_bytes() -> int:
    return _proc_bytes("meminfo", "MemAvailable")


def resident_bytes() -> int:
    return _proc_bytes("self/status", "VmRSS")


def peak_resident_bytes() -> int:
    """The most memory that this process has held. `getrusage` would count its parent's too."""
    return _proc_bytes("self/status", "VmHWM")
