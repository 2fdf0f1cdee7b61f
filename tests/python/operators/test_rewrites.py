"""Graphs that nearly match a rewrite's pattern, beside those that do."""

import math

import pytest
import torch
from checks import assert_runs_like_eager, compile_fully
from torch import nn
from torch.nn import functional


def norm(kind, channels):
    layer = kind(channels).eval()
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return layer


def test_a_scale_folds_only_along_the_channels_of_a_layer_that_nothing_else_reads():
    # Every axis has one size, so a wrong axis gives a wrong answer and not an error.
    plain, grouped = nn.Conv2d(6, 6, 3, padding=1), nn.Conv2d(6, 6, 1, groups=3)
    transposed = nn.ConvTranspose2d(6, 6, 3, padding=1, groups=2)
    linear, scale = nn.Linear(6, 6), nn.Parameter(torch.randn(6))
    image, sequence = norm(nn.BatchNorm2d, 6), norm(nn.BatchNorm1d, 6)

    def model(x):
        shared = plain(x * 2)
        return (
            [image(layer(x)) for layer in (plain, grouped, transposed)],
            (image(shared), shared, plain(image(x)), image(plain(x).transpose(1, 2))),
            (plain(x + 1) * scale, linear(x) * scale[:, None], scale / (linear(x + 1).abs() + 1)),
            (sequence(linear(x[0])), sequence(linear(x[0, 0])), scale - linear(x + 2) * scale),
        )

    assert_runs_like_eager(compile_fully(model), model, torch.randn(6, 6, 6, 6))


def test_alpha_and_beta_survive_folding_and_joining():
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)

    def model(x):
        return (
            torch.addmm(first.bias, x, first.weight, beta=0.5, alpha=2) * second.bias,
            torch.addmm(second.bias, x, second.weight, beta=0),
            torch.addmm(first.bias[:, None], x, second.weight.t()),
            torch.add(first(x), second.bias, alpha=3),
            torch.sub(first.bias, second(x), alpha=-2),
        )

    assert_runs_like_eager(compile_fully(model), model, torch.randn(8, 8))


def test_only_projections_of_one_value_are_joined():
    layers = [nn.Linear(8, width, bias=bias) for width, bias in ((8, True), (5, False), (8, True))]

    def model(x):
        return [layer(x) for layer in layers], layers[0](x.t()), layers[2](x[1:]), layers[1](-x)

    assert_runs_like_eager(compile_fully(model), model, torch.randn(8, 8))


def by_matmul(q, k, v, mask):
    scores = q @ k.mT / math.sqrt(q.size(-1))
    return scores.masked_fill(~mask, -math.inf).softmax(-1) @ v


def by_einsum(q, k, v, mask):
    q, k, v = (x.flatten(0, 1).mT for x in (q, k, v))
    weights = torch.einsum("bct,bcs->bts", q * 0.5, k * 0.5).float().softmax(-1)
    return torch.einsum("bts,bcs->bct", weights.to(v.dtype), v)


def by_baddbmm(q, k, v, mask):
    bias = torch.where(mask, 0, torch.finfo(q.dtype).min)
    return torch.baddbmm(bias, q[0], k[0].mT, alpha=0.25).softmax(2).bmm(v[0])


def over_the_queries(q, k, v, mask):
    return (q @ k.mT).softmax(-2) @ v


def with_its_weights(q, k, v, mask):
    weights = functional.softmax(q @ k.mT * 0.3, -1)
    return weights @ v, weights, weights.mT @ v


@pytest.mark.parametrize("dynamic", [False, True])
def test_attention_as_people_write_it(dynamic):
    def model(*inputs):
        forms = by_matmul, by_einsum, by_baddbmm, over_the_queries, with_its_weights
        return [form(*inputs) for form in forms]

    compiled = compile_fully(model, dynamic)
    for length in (16, 37):
        # Written by hand, a query that sees no key gives NaN, and not zeros.
        mask = torch.rand(length, length) < 0.6
        mask[3] = False
        assert_runs_like_eager(compiled, model, *torch.randn(3, 2, 3, length, 16), mask)
