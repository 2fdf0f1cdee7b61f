"""Each modelled family of instructions against the manual, on the interpreter or on a card.

On a card, if the environment variable RECORDINGS names a folder, what the card gave is saved there.
Copies of those files in `recorded/` are replayed on the interpreter.
"""

import os
import zlib
from pathlib import Path

import numpy as np
import probe
import pytest
import scalar_probes
import standin_control
import torch
import warp_probes

PROBES = [*scalar_probes.probes(), *warp_probes.probes()]
RECORDINGS = sorted(Path(__file__).with_name("recorded").glob("*.npz"))


def record(path: Path, body: str, case: probe.Case, outputs: np.ndarray) -> None:
    np.savez_compressed(path, body=body, **vars(case) | {"outputs": outputs})


def replay(path: Path) -> None:
    with np.load(path) as saved:
        tolerances = float(saved["relative"]), float(saved["absolute"])
        case = probe.Case(saved["inputs"], saved["outputs"], *tolerances)
        probe.compare(probe.run(str(saved["body"]), case), case)


@pytest.mark.parametrize("subject", PROBES, ids=lambda subject: subject.name)
def test_an_instruction_follows_the_manual(subject: probe.Probe) -> None:
    case = subject.case(np.random.default_rng(zlib.crc32(subject.name.encode())))
    outputs = probe.run(subject.body, case)
    if (folder := os.environ.get("RECORDINGS")) and not standin_control.is_active():
        card = "sm_{}{}".format(*torch.cuda.get_device_capability())
        record(Path(folder, f"{card}-{subject.name}.npz"), subject.body, case, outputs)
    probe.compare(outputs, case)


@pytest.mark.standin
@pytest.mark.parametrize("path", RECORDINGS, ids=[path.stem for path in RECORDINGS])
def test_the_interpreter_repeats_a_card(path: Path) -> None:
    replay(path)


def test_a_recording_that_differs_is_noticed(tmp_path: Path) -> None:
    subject, path = PROBES[0], tmp_path / "recording.npz"
    case = subject.case(np.random.default_rng(0))
    record(path, subject.body, case, case.outputs)
    replay(path)
    record(path, subject.body, case, case.outputs + 1)
    with pytest.raises(AssertionError, match="threads differ"):
        replay(path)
