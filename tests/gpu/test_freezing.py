"""Weights are prepared once, and again exactly when they change."""

import gc

import pytest
import torch
from gpu_checks import FLOATS, GPU, assert_near, check, compile_on_gpu, kernels_of, on_gpu
from torch import nn, randn

import vitrify
from vitrify import _core

pytestmark = pytest.mark.usefixtures("no_gradients")


def convolution_and_norm():
    norm = nn.BatchNorm2d(16)
    for vector in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        vector.data.uniform_(0.5, 2)
    return nn.Sequential(nn.Conv2d(8, 16, 3, padding=1), norm, nn.ReLU()).eval()


def images(dtype=torch.float32):
    return randn(2, 8, 5, 5, dtype=dtype).contiguous(memory_format=torch.channels_last)


def assert_is_current(compiled, model, x):
    assert_near(compiled(on_gpu(x)), on_gpu(model, "cpu")(x))


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        heads = (f(x).view(2, -1, 2, 16).transpose(1, 2) for f in (self.q, self.k, self.v))
        return nn.functional.scaled_dot_product_attention(*heads)


class Transposed(nn.Module):
    """Its weight lies as GPT-2's do."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(32, 24))

    def forward(self, x):
        return x @ self.weight


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_convolution_its_norm_and_its_activation_are_one_kernel(dtype):
    compiled = check(convolution_and_norm(), (images(),), dtype=dtype)
    (kernel,) = kernels_of(compiled, on_gpu(images(dtype)))
    assert "= mul" not in kernel and kernel.count("= load") == 1


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_three_projections_are_one_product(dtype):
    compiled = check(Projections(), (randn(2, 9, 32),), dtype=dtype)
    kernels = kernels_of(compiled, on_gpu(randn(2, 9, 32, dtype=dtype)))
    assert [kernel.split()[0] for kernel in kernels] == ["tile", "attention"]


def test_a_weight_is_rearranged_once_or_else_read_where_it_lies():
    gc.collect()
    for model, copied in ((nn.Linear(32, 24, bias=False), 0), (Transposed(), 32 * 24 * 4)):
        before = _core.prepared_bytes()
        compiled = check(nn.Sequential(model), (randn(5, 32),))
        assert len(kernels_of(compiled, on_gpu(randn(5, 32)))) == 1
        assert _core.prepared_bytes() - before == copied


def test_weights_that_share_a_flat_buffer_at_any_offset_are_not_copied_in_a_call():
    model = on_gpu(nn.Sequential(nn.Linear(32, 24)))
    compiled, x = compile_on_gpu(model), randn(5, 32)
    assert_is_current(compiled, model, x)
    flat = randn(1000, device=GPU)
    model[0].weight.data, model[0].bias.data = flat[3:771].view(24, 32), flat[771:795]
    assert_is_current(compiled, model, x)
    assert len(kernels_of(compiled, on_gpu(x))) == 1
    flat.mul_(2)
    assert_is_current(compiled, model, x)


def test_an_input_that_starts_anywhere_is_read_and_written():
    compiled = compile_on_gpu(lambda x: x.add_(1) * 2)
    for start in (0, 1, 3):
        memory = torch.zeros(20, device=GPU)
        assert compiled(memory[start : start + 16]).cpu().eq(2).all()
        assert memory.cpu().tolist() == [0] * start + [1] * 16 + [0] * (4 - start)


def step_of_a_fused_optimiser(weight, _):
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], lr=0.5, fused=True).step()


@pytest.mark.parametrize("way", ["fused", "foreach"])
def test_optimisers_work_as_ever_once_weights_are_watched(way):
    check(convolution_and_norm(), (images(),))
    plain = randn(5, 3, requires_grad=True)
    weights = [plain.detach().clone().to(device).requires_grad_() for device in ("cpu", GPU)]
    for weight, options in ((plain, {"foreach": False}), *((x, {way: True}) for x in weights)):
        weight.grad = weight.detach().cos()
        torch.optim.AdamW([weight], lr=0.1, **options).step()
    torch.testing.assert_close(weights, [plain, plain], check_device=False)


def under_inference_mode(weight, _):
    with torch.inference_mode():
        weight.data[2, 1] += 3


WRITES = {
    "counted": lambda weight, _: weight.mul_(2),
    "one element through data": lambda weight, _: weight.data[7, 3, 1, 1].fill_(9),
    "an older view": lambda _, view: view.fill_(9),
    "new memory": lambda weight, _: setattr(weight, "data", torch.ones_like(weight)),
    "a copy from the host": lambda weight, _: weight.data.copy_(randn(weight.shape)),
    "a fused optimiser": step_of_a_fused_optimiser,
    "a list through data": lambda weight, _: torch._foreach_mul_([weight.data], 2),
    "inference mode": under_inference_mode,
    "a compiled function": lambda weight, _: compile_on_gpu(lambda w: w.add_(1))(weight.data),
}


@pytest.mark.parametrize("how", WRITES)
def test_every_write_is_seen_by_every_graph_at_its_next_call(how):
    model, x = on_gpu(convolution_and_norm()), images()
    weight = model[0].weight
    view = weight.data[3, 2]
    first, second = compile_on_gpu(model), compile_on_gpu(lambda x: model(x).clone())
    for _ in range(2):
        for compiled in (first, second):
            assert_is_current(compiled, model, x)
        WRITES[how](weight, view)
    for compiled in (first, second):
        assert_is_current(compiled, model, x)


def test_memory_that_cannot_be_watched_is_prepared_in_each_call():
    model, x = on_gpu(convolution_and_norm()), images()
    owner = model[0].weight.data
    model[0].weight.data = torch.from_dlpack(owner)
    compiled = compile_on_gpu(model)
    for _ in range(2):
        assert_is_current(compiled, model, x)
        owner[0] += 1


@pytest.mark.standin
def test_unchanged_weights_are_not_prepared_again():
    import standin_control

    model, x = on_gpu(convolution_and_norm()), on_gpu(images())
    compiled = compile_on_gpu(model)
    compiled(x)
    standin_control.reset_counters()
    compiled(x)
    assert standin_control.counters().launches == 1
    vitrify.refresh(model)
    compiled(x)
    assert standin_control.counters().launches > 2


def test_prepared_weights_go_with_the_model():
    gc.collect()
    before, model = _core.prepared_bytes(), on_gpu(convolution_and_norm())
    compile_on_gpu(model)(on_gpu(images()))
    assert _core.prepared_bytes() > before
    model.to("cpu")
    gc.collect()
    assert _core.prepared_bytes() == before
