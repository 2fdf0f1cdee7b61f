"""The engines of the suite `exported`."""

import sys
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.engines import Case, Engine, Vitrify
from benchmarks.results import SUBJECT

PROGRAM = "model.vitrify"
INPUTS = "program-inputs.npz"


class Exporting(Vitrify):
    """The subject, which first saves its model for `Loaded`, before it holds prepared weights."""

    fallback = None

    def __init__(self, case: Case, folder: Path) -> None:
        import torch

        import vitrify

        super().__init__(case, folder)
        shapes = torch.export.ShapesCollection()
        for x in self.inputs if case.symbolic else ():
            shapes[x] = {0: torch.export.Dim.DYNAMIC}
        vitrify.export(self.model, self.inputs, dynamic_shapes=shapes).save(folder / PROGRAM)
        np.savez(folder / INPUTS, *(x.numpy() for x in self.inputs))


class Loaded(Engine):
    """The saved program, on NumPy's arrays and its own threads."""

    name = f"{SUBJECT}-loaded"
    settles_at_once = True

    def compile(self) -> None:
        sys.modules["torch"] = None  # type: ignore[assignment]
        import vitrify

        self.inputs = list(np.load(self.folder / INPUTS).values())
        self.program = vitrify.load(self.folder / PROGRAM, threads=self.case.threads)
        # The mapping outlasts the name, and all the workloads together would fill a small disk.
        (self.folder / PROGRAM).unlink()

    def run(self) -> ArrayLike:
        output: ArrayLike = self.program(*self.inputs)
        return output
