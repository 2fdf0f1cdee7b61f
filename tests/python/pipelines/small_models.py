"""Small models for the tests of `vitrify.compile`, and the checks that those share."""

import copy

import numpy as np
import torch
from torch import nn

import vitrify

X = torch.linspace(-1, 1, 12).view(3, 4)


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.decoder = nn.Linear(4, 4)
        self.table = nn.Parameter(torch.randn(4, 4))
        self.gain = 2

    def forward(self, x, shift=0):
        return self.decoder(self.encoder(x)) * self.gain + shift

    def score(self, x):
        return (x @ self.table).sigmoid()

    def generate(self, x):
        for _ in range(3):
            x = self.decoder(x)
        return x


class Predictor(nn.Module):
    def __init__(self):
        super().__init__()
        self.transform = nn.Softsign()
        self.model = Codec()

    def forward(self, pages):
        return self.model(self.transform(torch.from_numpy(np.stack(pages))))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return x + self.linear(x).tanh()


def compile_fully(target, **options):
    return vitrify.compile(target, require_full_compilation=True, fullgraph=True, **options)


def with_twin(model=None):
    model = model or Codec()
    twin = copy.deepcopy(model)
    return compile_fully(model), twin


def used(target):
    return list(vitrify.compiled_parts(target))


def assert_runs_in_eager(function, twin):
    runs = vitrify.statistics().runs
    assert torch.equal(function(X), twin(X))
    assert vitrify.statistics().runs == runs
