"""Small models, and the programs that they export to."""

import torch
from torch import nn

import vitrify


class Scorer(nn.Module):
    """Its input `ids` may be out of range, and has a length that varies."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 4)
        self.norm = nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 3)

    def forward(self, x, ids, scale=1.0):
        scores = self.head(self.norm(x) + self.embedding(ids).mean(1)) * scale
        return {"scores": scores, "best": scores.argmax(1)}


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total.add_(x)
        return self.total * 2


class Function(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.forward = forward


def export_function(function, *examples):
    return vitrify.export(Function(function).eval(), examples)


def export_scorer(fewest=1, most=8):
    torch.manual_seed(0)
    model = Scorer().eval().requires_grad_(False)
    batch = torch.export.Dim("batch", min=fewest, max=most)
    shapes = {
        "x": {0: batch},
        "ids": {0: batch, 1: torch.export.Dim("length", max=6)},
        "scale": None,
    }
    return model, vitrify.export(model, (*scorer_inputs(4), 2.0), dynamic_shapes=shapes)


def scorer_inputs(rows, length=5):
    return torch.randn(rows, 4), torch.randint(10, (rows, length))
