"""Runs the Python in a page of the manual, among the names that its examples take for granted."""

import re
import types

import torch
from torch import nn

import vitrify


def read_blocks(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def needs_a_cluster(block):
    """tests/python/deploy/cluster.py runs these."""
    return "vitrify.ray" in block


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 32, 8, stride=8)
        self.head = nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.stem(x).relu().mean((2, 3)))


class Pipeline:
    """Like one of diffusers, it is no module, and takes text."""

    def __init__(self):
        self.unet = Model().eval()

    @classmethod
    def from_pretrained(cls, name):
        return cls()

    @torch.no_grad()
    def __call__(self, prompt, num_inference_steps=2):
        steps = [self.unet(torch.randn(1, 3, 32, 32)) for _ in range(num_inference_steps)]
        return types.SimpleNamespace(images=steps[-1])


def make_names():
    if not hasattr(torch.ops.mylib, "swish"):
        torch.library.define("mylib::swish", "(Tensor x) -> Tensor")
    x, x1, x2 = torch.randn(3, 1, 3, 224, 224)
    return {
        "torch": torch,
        "vitrify": vitrify,
        "model": Model().eval(),
        "pipe": Pipeline(),
        "DiffusionPipeline": Pipeline,
        "name": "a model's name",
        "x": x,
        "x1": x1,
        "x2": x2,
    }


def run_block(block, title, names):
    fallbacks = vitrify.statistics().fallbacks
    exec(compile(block, title, "exec"), names)
    assert vitrify.statistics().fallbacks == fallbacks, f"not compiled:\n{block}"


def run(page):
    """Each block has a new model, and the other names that earlier blocks left."""
    names = make_names()
    for number, block in enumerate(read_blocks(page), 1):
        if not needs_a_cluster(block):
            names["model"] = make_names()["model"]
            run_block(block, f"{page.name}, block {number}", names)
