"""Programs that are saved here run under qemu on other processors. `make test-emulated` builds
what these tests need."""

import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import vitrify

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the cross-compiler is for x86-64"),
]

BUILD = Path(__file__).parents[3] / "build"
ARM = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
COMMANDS = {
    "sse4": ["qemu-x86_64", "-cpu", "Nehalem", BUILD / "vitrify-run"],
    "neon": [*ARM, "-cpu", "cortex-a53", BUILD / "arm/vitrify-run"],
    "neon_dot": [*ARM, "-cpu", "neoverse-n1", BUILD / "arm/vitrify-run"],
    "neon_i8mm": [*ARM, "-cpu", "max,sve=off", BUILD / "arm/vitrify-run"],
}


class Net(nn.Module):
    """Has each kind of kernel, a branch, half floats and a call to the C library."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(16, 32, 3, stride=2)
        self.side = nn.Linear(29 * 33, 64)
        self.convolution = nn.Conv2d(32, 64, 3, padding=1)
        self.projection = nn.Linear(64, 192)
        self.head = nn.Linear(64, 19)
        self.table = nn.Parameter(torch.randn(64).half())

    def forward(self, image):
        x = self.convolution(self.stem(image).relu()).flatten(2).transpose(1, 2)
        x = nn.functional.layer_norm(x, [64]) + self.table.float()
        x = x + self.side(image.flatten(2)).mean(1, keepdim=True)
        x = nn.functional.scaled_dot_product_attention(*self.projection(x)[:, None].chunk(3, -1))
        x = torch.cond(image.mean() > 0, torch.atan, torch.tanh, (x.flatten(1, 2),))
        return self.head(x).topk(5).values


# Only layers that read the input encode their activations. Any other's would depend on how the
# processor rounded, and could land on the next code.
SCHEMES = {"float": None, "int8dq": {"stem": "int8dq", "side": "int8dq"}, "int4wo": "int4wo-32"}


@pytest.fixture(scope="module", params=SCHEMES.values(), ids=SCHEMES)
def saved(request, tmp_path_factory):
    """A file, and an input for each side of its branch, with its answer."""
    torch.manual_seed(0)
    model = Net().eval()
    image = vitrify.Input(
        min_shape=(1, 16, 29, 33), opt_shape=(2, 16, 29, 33), max_shape=(4, 16, 29, 33)
    )
    program = vitrify.export(model, (image,), quantization=request.param)
    path = tmp_path_factory.mktemp("saved") / "net.vitrify"
    program.save(path)
    inputs = [torch.randn(1, 16, 29, 33) + 1, torch.randn(3, 16, 29, 33) - 1]
    reference = program if request.param else model
    with torch.no_grad():
        return path, [(x.numpy(), reference(x).numpy()) for x in inputs]


@pytest.mark.parametrize("isa", COMMANDS)
def test_a_saved_program_gives_the_same_answers(saved, isa, tmp_path, monkeypatch):
    monkeypatch.delenv("VITRIFY_ISA", raising=False)
    path, cases = saved

    def vitrify_run(*arguments):
        command = [*COMMANDS[isa], *arguments]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    assert isa in vitrify_run("warm", path).replace(",", " ").split()
    for image, expected in cases:
        np.save(tmp_path / "in.npy", image)
        vitrify_run("run", path, tmp_path / "in.npy", "-o", tmp_path / "out.npy")
        np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, rtol=0, atol=1e-5)
