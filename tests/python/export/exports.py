"""What the tests of export share."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import vitrify


class Call(nn.Module):
    """A module that holds `parts`, and whose forward is `function(self, *args)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, torch.Tensor) and not isinstance(part, nn.Parameter):
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)
        self.eval()

    def forward(self, *args):
        return self.function(self, *args)


def rows(low, opt, high, *rest, **keywords):
    """An `Input` whose first axis varies."""
    ends = {"min_shape": low, "opt_shape": opt, "max_shape": high}
    return vitrify.Input(**{end: (size, *rest) for end, size in ends.items()}, **keywords)


@torch.no_grad()
def assert_agrees(program, model, *args):
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    torch.testing.assert_close(program(*ours), model(*theirs), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(ours, theirs)


def refusal(*args, **keywords):
    with pytest.raises(vitrify.CompilationError) as caught:
        vitrify.export(*args, **keywords)
    return str(caught.value)


def stage(folder, name):
    """The text of one stage, from the first graph that `debug=folder` saved."""
    return min(folder.glob(f"*/*-{name}.txt")).read_text()


_RUN = """
import sys
sys.modules["torch"] = None
import numpy as np, vitrify
folder = sys.argv[1]
inputs = np.load(f"{folder}/inputs.npz").values()
np.save(f"{folder}/output.npy", vitrify.load(f"{folder}/model.vitrify")(*inputs))
print(vitrify._core.host_isa())
"""


def run_without_torch(folder, inputs, **environment):
    """Runs `folder/model.vitrify` where PyTorch cannot be imported. Gives the output and ISA."""
    np.savez(folder / "inputs.npz", *(x.numpy() for x in inputs))
    finished = subprocess.run(
        [sys.executable, "-c", _RUN, str(folder)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return torch.from_numpy(np.load(folder / "output.npy")), finished.stdout.strip()
