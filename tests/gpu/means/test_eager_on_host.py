"""Eager PyTorch works on the stand-in's devices, and behaves there as it does on a card."""

import copy
from collections.abc import Callable

import pytest
import standin_control
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = [pytest.mark.standin, pytest.mark.caching]

MODULES: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "convolution": (lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)), (2, 3, 8, 8)),
    "norms": (lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.LayerNorm(6), nn.RMSNorm(6)), (2, 4, 6)),
    "transformer": (lambda: nn.TransformerEncoderLayer(16, 2, 16), (3, 2, 16)),
    "lstm": (lambda: nn.LSTM(4, 5, 2, bidirectional=True), (3, 2, 4)),
    "lstm cell": (lambda: nn.LSTMCell(4, 5), (2, 4)),
    "gru cell": (lambda: nn.GRUCell(4, 5), (2, 4)),
}


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-2)])
@torch.no_grad()
def test_a_module_matches_the_cpu(name: str, dtype: torch.dtype, tolerance: float) -> None:
    torch.manual_seed(0)
    make, shape = MODULES[name]
    module, x = make().eval(), torch.randn(shape)
    result = copy.deepcopy(module).to("cuda:1", dtype)(x.to("cuda:1", dtype))[0]
    assert (result.device, result.dtype) == (torch.device("cuda:1"), dtype)
    torch.testing.assert_close(result.cpu().float(), module(x)[0], rtol=0, atol=tolerance)


@pytest.mark.parametrize("backend", ["FLASH", "EFFICIENT", "CUDNN"])
def test_fused_attention_matches_the_cpu(backend: str) -> None:
    torch.manual_seed(0)
    inputs = torch.randn(3, 1, 2, 64, 32).half()
    with sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):
        result = functional.scaled_dot_product_attention(*inputs.cuda(), is_causal=True)
    expected = functional.scaled_dot_product_attention(*inputs.float(), is_causal=True)
    torch.testing.assert_close(result.cpu().float(), expected, rtol=0, atol=2e-3)


def test_results_keep_their_strides() -> None:
    x = torch.ones(2, 4, 5, 5, device="cuda").contiguous(memory_format=torch.channels_last)
    assert (x + 1).stride() == functional.conv2d(x, x.new_ones(4, 4, 1, 1)).stride() == x.stride()


def test_an_out_argument_is_resized() -> None:
    x, out = torch.arange(3, device="cuda"), torch.empty(0, dtype=torch.int64, device="cuda")
    assert torch.cat([x, x], out=out).tolist() == [0, 1, 2, 0, 1, 2]


def test_random_numbers_follow_the_cuda_generator() -> None:
    def draws(seed: int) -> list[float]:
        torch.cuda.manual_seed(seed)
        return [torch.randn(1, device="cuda").item() for _ in range(2)]

    state, first = torch.get_rng_state(), draws(1)
    assert first == draws(1) != draws(2) and first[0] != first[1]
    assert torch.equal(state, torch.get_rng_state())


def test_a_number_may_stand_for_a_tensor() -> None:
    x = torch.arange(4, device="cuda")
    assert (x % 3).tolist() == [0, 1, 2, 0] and (x % 1.5).dtype == torch.float32


def test_devices_do_not_mix() -> None:
    for other in ("cuda:1", "cpu"):
        with pytest.raises(RuntimeError, match="same device"):
            torch.ones(2, device="cuda:0") + torch.ones(2, device=other)


def test_only_a_write_ends_copy_on_write() -> None:
    x = torch.ones(4, device="cuda")[1:]
    torch._lazy_clone(x)
    assert (x + 1).sum().item() == 6 and torch._C._is_cow_tensor(x)
    assert not torch._C._is_cow_tensor(x.add_(1))


def test_eager_operations_are_not_counted_as_waits() -> None:
    standin_control.reset_counters()
    torch.ones(3, device="cuda").exp().cpu()
    assert standin_control.counters().waits == 0
