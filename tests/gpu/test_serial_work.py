"""Work that would leave most of a card idle is spread over it, or left to PyTorch."""

import pytest
import torch
from gpu_checks import assert_near, check, compile_on_gpu, kernels_of, on_gpu
from torch import nn, randn

import vitrify

pytestmark = pytest.mark.usefixtures("no_gradients")

SERIAL = {
    "index_add": lambda x: torch.zeros_like(x[:9]).index_add(
        0, (x.abs() * 2).long().clamp(max=8), x
    ),
    "sort": lambda x: x.sort().values,
    "topk": lambda x: x.topk(3).values,
    "median": lambda x: x.median(),
}


@pytest.mark.filterwarnings("error::vitrify.FallbackWarning")
@pytest.mark.parametrize("name", SERIAL)
@pytest.mark.parametrize(("length", "is_left"), [(100, False), (3000, True)])
def test_long_sorts_and_scatters_stay_in_pytorch(name, length, is_left):
    x = randn(length)
    assert_near(vitrify.compile(SERIAL[name], dynamic=False)(on_gpu(x)), SERIAL[name](x))
    assert bool(vitrify.statistics().records[-1].fallbacks) == is_left


def test_a_prompt_fills_a_static_cache_in_parallel():
    def fill(cache, keys, filled):
        return cache.index_copy_(1, torch.arange(300, device=keys.device) + filled, keys * 2).sum(1)

    inputs = randn(2, 310, 8), randn(2, 300, 8), torch.tensor(7)
    compiled, given = vitrify.compile(fill), on_gpu(inputs)
    assert_near((compiled(*given), given[0]), (fill(*inputs), inputs[0]))
    assert not vitrify.statistics().records[-1].fallbacks
    assert not any("serial" in text for text in kernels_of(compiled, *given))


def test_positions_past_the_end_raise_and_lose_nothing():
    def fill(cache, keys, filled):
        cache.index_copy_(0, torch.arange(40, device=keys.device) + filled, keys)

    compiled, cache, keys = compile_on_gpu(fill), randn(64), randn(40)
    own = on_gpu(cache)
    compiled(own, on_gpu(keys), on_gpu(torch.tensor(3)))
    fill(cache, keys, 3)
    assert torch.equal(own.cpu(), cache)
    with pytest.raises(IndexError):
        compiled(own, on_gpu(keys), on_gpu(torch.tensor(50)))
    assert torch.equal(own.cpu()[:50], cache[:50])


def test_recurrent_layers_stay_in_cudnn():
    model, x = nn.GRU(8, 8), randn(5, 2, 8)
    assert_near(vitrify.compile(on_gpu(model))(on_gpu(x)), model(x))
    assert [each.operation for each in vitrify.statistics().records[-1].fallbacks] == [
        "vitrify.gru.default"
    ]


def test_long_columns_are_summed_in_parts():
    x = randn(4096, 40)
    assert len(kernels_of(check(lambda x: x.sum(0), (x,)), on_gpu(x))) == 2
