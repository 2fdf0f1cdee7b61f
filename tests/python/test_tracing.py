"""The short cuts that Vitrify takes through PyTorch's tracing change nothing of what it finds."""

from unittest import mock

import pytest
import torch
from checks import assert_runs_like_eager, compile_fully
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only

import vitrify.frontend.dynamo.backend  # noqa: F401 - it installs the rules
from vitrify._torch import dynamo, fakes

aten = torch.ops.aten

IMAGES = {
    "contiguous": lambda: torch.randn(2, 3, 4, 5),
    "channels last": lambda: torch.randn(2, 4, 5, 3).permute(0, 3, 1, 2),
    "one pixel": lambda: torch.randn(2, 1, 1, 3).permute(0, 3, 1, 2),
    "bfloat16": lambda: torch.randn(2, 3, 4, 5).bfloat16(),
}


def calls(x):
    vector = x.new_ones(3)
    for name in fakes.ACTIVATIONS:
        yield getattr(aten, name).default, (x,)
        yield getattr(aten, f"{name}_").default, (x,)
    yield aten._native_batch_norm_legit_no_training.default, (x, *[vector] * 4, 0.1, 1e-5)
    yield aten.native_layer_norm.default, (x.contiguous(), x.shape[2:], None, None, 1e-5)
    yield aten.addmm.default, (vector, x.new_ones(4, 2).T, x.new_ones(4, 3))
    yield aten.mm.default, (x.new_ones(4, 2).T, x.new_ones(4, 3))
    yield aten.bmm.default, (x[0], x[1].mT)


def layouts(results):
    return [
        (
            x.dtype,
            x.shape,
            [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1],
        )
        for x in tree_leaves(results)
    ]


@pytest.mark.parametrize("kind", IMAGES)
def test_each_rule_describes_what_eager_gives(kind, monkeypatch):
    monkeypatch.setattr(dynamo, "is_tracing_for_vitrify", lambda: True)
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    for operation, arguments in list(calls(IMAGES[kind]())):
        stand_ins = tree_map_only(torch.Tensor, mode.from_tensor, arguments)
        with mode, mock.patch.object(mode, "dispatch", wraps=mode.dispatch) as usual_way:
            described = operation(*stand_ins)
        assert operation not in [call.args[0] for call in usual_way.call_args_list]
        assert layouts(described) == layouts(operation(*arguments)), operation


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_views_and_products_of_symbolic_sizes(mode):
    def function(x, weight):
        heads = nn.functional.linear(x, weight, weight[:, 0]).view(x.size(0), -1, 3, 2)
        heads = heads.transpose(1, 2)
        scores = heads @ heads.mT
        scores.view(-1)[::2] *= 2
        # The last three need a broadcast, a guard, and strides that are not contiguous.
        return (
            heads,
            scores,
            scores[:1] @ heads,
            x.view(2, -1),
            x[1:].mT.view(-1, 1, *x.mT.shape[1:]),
        )

    compiled, weight = compile_fully(function, True), nn.Parameter(torch.randn(6, 7).double())
    for shape in (4, 5, 7), (10, 9, 7), (5, 8, 7):
        with mode():
            assert_runs_like_eager(compiled, function, torch.randn(shape).double(), weight)


@pytest.mark.parametrize("shape", [(-1, -1), (-2, 1), (0, -1), (5, -1), (4, 4)])
def test_a_view_that_does_not_fit_is_still_an_error(shape):
    with pytest.raises(RuntimeError):
        compile_fully(lambda x: x.view(shape) + 1, True)(torch.randn(3, 4))


def test_a_long_chain_of_arithmetic_on_sizes():
    def function(x):
        count = x.size(0)
        for _ in range(600):
            count = count + 1
        return x * count

    assert_runs_like_eager(compile_fully(function, True), function, torch.randn(3))


@pytest.mark.parametrize("dynamic", [False, True])
def test_what_no_rule_covers_is_traced_as_ever(dynamic):
    def function(x, counts):
        return x.permute(1, 2, 0).relu(), counts.sigmoid(), (x + 1)[:, ::2].tanh_()

    inputs = torch.randn(2, 4, 5), torch.arange(6)
    assert_runs_like_eager(compile_fully(function, dynamic), function, *inputs)


@pytest.mark.parametrize("layer", [nn.Linear(5, 2), nn.LayerNorm(5), nn.BatchNorm1d(5).eval()])
def test_sizes_that_do_not_fit_are_still_an_error(layer):
    with pytest.raises(RuntimeError), torch.no_grad():
        compile_fully(layer)(torch.randn(3, 4))
