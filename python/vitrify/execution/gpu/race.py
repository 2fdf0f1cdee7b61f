"""Races each heavy operation against PyTorch's own kernel, which also checks its answer."""

import dataclasses
import functools
import json
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from vitrify import _core
from vitrify._torch import cuda
from vitrify.errors import AccuracyWarning
from vitrify.execution.gpu import timing
from vitrify.execution.reporting import callers_level
from vitrify.records import RaceRecord

Run = Callable[..., list[Tensor]]

LEAST_GAIN = 0.03
"""A smaller one may be noise, and is not worth a call into Python."""
LEAST_SECONDS = 4e-6
"""Neither a kernel of PyTorch's nor the one after it starts while the last one ends."""

TOLERANCES = {torch.float32: 4e-3, torch.float16: 1e-2, torch.bfloat16: 6e-2}
"""For the largest difference, over the largest result. Both sides round, PyTorch's partial sums may
have 16 bits, and float32 may be TF32. A faulty kernel misses by far more."""


class Referee:
    """What `_core.compile` asks. `choice` is the option `gpu_kernels`."""

    def __init__(
        self, device: torch.device, choice: str, load: Callable[[_core.Graph], Run]
    ) -> None:
        self.records: list[RaceRecord] = []
        self._device, self._choice, self._load = device, choice, load

    def __call__(self, contests: Sequence[_core.Contest]) -> list[bool]:
        if self._choice == "pytorch":
            records = [RaceRecord(each.name, "pytorch", note="pinned") for each in contests]
        else:
            with torch.cuda.device(self._device), cuda.plainly():
                records = self._recall_or_race(contests)
        for contest, record in zip(contests, records, strict=True):
            self.records.append(dataclasses.replace(record, count=contest.count))
            if record.disagrees:
                message = (
                    f"Vitrify's {record.operation} disagrees with PyTorch's ({record.note}), so "
                    "PyTorch's is used. Please report this."
                )
                warnings.warn(message, AccuracyWarning, stacklevel=callers_level())
        return [record.winner == "pytorch" for record in records]

    def _recall_or_race(self, contests: Sequence[_core.Contest]) -> list[RaceRecord]:
        keys = [f"race {timing.setting(self._device)} {x.is_charged} {x.ours}" for x in contests]
        known = [text and RaceRecord(**json.loads(text)) for text in map(_core.recall, keys)]
        if torch.cuda.is_current_stream_capturing():
            return [
                own or _unraced(x, "a CUDA graph was being captured")
                for own, x in zip(known, contests, strict=True)
            ]
        graphs = [
            g for own, x in zip(known, contests, strict=True) if not own for g in (x.ours, x.theirs)
        ]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            runs = iter(list(pool.map(self._load, graphs)))

        def race(key: str, contest: _core.Contest) -> RaceRecord:
            try:
                record = self._race(contest, next(runs), next(runs))
            except torch.OutOfMemoryError:
                return _unraced(contest, "there was no memory for it")
            _core.remember(key, json.dumps(dataclasses.asdict(record)).encode())
            return record

        return [own or race(key, x) for own, key, x in zip(known, keys, contests, strict=True)]

    def _race(self, contest: _core.Contest, ours: Run, theirs: Run) -> RaceRecord:
        inputs = timing.made_up_inputs(contest.ours, self._device)
        (actual,) = ours(*inputs)
        try:
            (expected,) = theirs(*inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            return _unraced(contest, f"PyTorch's failed: {str(error).splitlines()[0]}")
        scale = torch.linalg.vector_norm(expected, torch.inf, dtype=torch.float32)
        difference = float(
            torch.linalg.vector_norm(actual.sub_(expected), torch.inf, dtype=torch.float32) / scale
        )
        if not difference <= TOLERANCES[expected.dtype]:
            return RaceRecord(
                contest.name,
                "pytorch",
                note=f"by {difference:.2g} of the largest result",
                disagrees=True,
            )
        del actual, expected
        calls = [functools.partial(run, *inputs) for run in (ours, theirs)]
        own_steps, their_steps = timing.time_steps(calls, self._device)
        own, other = sum(own_steps), sum(their_steps if contest.is_charged else their_steps[:-1])
        is_beaten = own - other > max(own * LEAST_GAIN, LEAST_SECONDS)
        return RaceRecord(contest.name, "pytorch" if is_beaten else "vitrify", own, other)


def _unraced(contest: _core.Contest, reason: str) -> RaceRecord:
    return RaceRecord(contest.name, "vitrify", note=f"no race, as {reason}")
