"""Writes the pickles of one layout of the package: `python write_pickles.py FOLDER`.

Each NAME.pickle holds something compiled, an input, and eager PyTorch's answer. Pickles name the
package's modules, so a release that moves those gets a folder of its own. So does a new file
format, for the program's pickle.
"""

import pickle
import sys
from pathlib import Path

import torch
from torch import nn

import vitrify


def samples():
    def model():
        return nn.Sequential(nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 4)).eval()

    x = torch.randn(3, 32)
    for name, options in {
        "module": {"dynamic": False, "torch_executed_ops": ["aten.erf"]},
        "calibrated": {"quantization": "int8sq", "calibration": [x]},
    }.items():
        plain = model()
        expected = plain(x)
        vitrify.compile(plain, **options)(x)
        yield name, (plain, x, expected)
    yield "function", (vitrify.compile(torch.tanh), x, x.tanh())
    plain = model()
    expected = plain(x)
    yield "program", (vitrify.export(plain, (x,)), x, expected)
    yield "method", (vitrify.compile(plain).forward, x, expected)
    result = vitrify.export(lambda x: x.max(1), (x,))(x)
    yield "result", (result, x, tuple(x.max(1)))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    with torch.no_grad():
        for name, sample in samples():
            (folder / f"{name}.pickle").write_bytes(pickle.dumps(sample))
