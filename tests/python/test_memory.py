"""Strides, aliasing and in-place updates are eager's."""

import pytest
import torch
from checks import (
    assert_runs_like_eager,
    assert_same,
    compile_fully,
    compile_partly,
    last_record,
    opaque,
)
from torch import nn
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor

import vitrify

pytestmark = pytest.mark.filterwarnings("ignore::vitrify.FallbackWarning")

INPUTS = {
    "transposed": lambda: torch.randn(5, 4).t(),
    "gaps": lambda: torch.randn(9, 12)[1::2, 2:7],
    "expanded": lambda: torch.randn(1, 5).expand(4, 5),
    "overlapping": lambda: torch.randn(8).unfold(0, 5, 1),
    "channels_last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "empty": lambda: torch.randn(0, 5),
    "scalar": lambda: torch.randn(()),
}

OUTPUTS = {
    "transposed": lambda x: (x + 1).t(),
    "gaps": lambda x: (x + 1)[1:, ::2],
    "expanded": lambda x: x.sum(1, keepdim=True).expand(-1, 3),
    "split": lambda x: (x + 1).chunk(2, dim=1),
    "twice": lambda x: [(y := x + 1), y],
    "equal": lambda x: [x + 1, x + 1],
    "base_and_view": lambda x: [(y := x + 1), y[1], y.t(), y.detach()],
    "input_view": lambda x: [x.t()[1:], x + 1],
    "input_copy": lambda x: [x.clone(), x.t().contiguous()],
    "constant": lambda x: [torch.tensor([1.0, 2.0]), torch.zeros(3)],
}


def sharing(tensors):
    """For each tensor, the first that has the same memory, and its own place there."""
    memories = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [(memories.index(m), t.storage_offset()) for m, t in zip(memories, tensors, strict=True)]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", INPUTS)
def test_inputs_may_have_any_strides(kind, dynamic):
    def model(x):
        return x * 2 + 1, x.sum()

    assert_runs_like_eager(compile_fully(model, dynamic), model, INPUTS[kind]())


def test_one_function_takes_every_layout_in_turn():
    compiled = compile_fully(lambda x: x.exp())
    for make in [*INPUTS.values()] * 2:
        assert_runs_like_eager(compiled, torch.exp, make())


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_outputs_are_fresh_and_alias_what_they_do_in_eager(kind, dynamic):
    def call_twice(model):
        results = [model(x), model(x)]
        return [x, *(t for r in results for t in ([r] if isinstance(r, torch.Tensor) else r))]

    x = torch.randn(5, 6)[1:]
    actual, expected = call_twice(compile_fully(OUTPUTS[kind], dynamic)), call_twice(OUTPUTS[kind])
    assert_same(actual, expected)
    assert sharing(actual) == sharing(expected)


@pytest.mark.parametrize("order", [(0, 3, 1, 2), (0, 2, 1, 3), (3, 2, 1, 0)], ids=str)
def test_results_have_eagers_strides_whatever_the_order_of_the_inputs_axes(order):
    def model(x, w):
        return (
            (
                functional.batch_norm(x, w, w, w, w),
                functional.batch_norm(x, None, None, training=True),
            ),
            (functional.group_norm(x, 2), functional.layer_norm(x, [6]), x.softmax(1)),
            (functional.max_pool2d(x, 2), functional.interpolate(x, scale_factor=2.0)),
            (functional.logsigmoid(x), functional.pad(x, (1, 1)), x.roll(1, 1), x.roll(2)),
            (torch.cat([x, x]), x.flip(1), x.sort(1).values, x.index_add(1, w.long(), x), x.sum(1)),
        )

    x = torch.randn(6, 6, 6, 6).permute(order)
    assert_runs_like_eager(compile_fully(model), model, x, torch.rand(6) * 5)


def test_a_view_of_an_input_follows_the_inputs_offset():
    def model(x):
        return opaque(x[1:]) + 1

    compiled, rows = compile_partly(model), torch.randn(9, 4)
    for start in (2, 0, 5):
        assert_runs_like_eager(compiled, model, rows[start : start + 3])


@pytest.mark.parametrize(
    "model",
    [
        lambda x: (x + 1)[2:].as_strided((2, 2), (1, 2), 1) * 2,
        lambda x: (x.t() + 1)[:, 1].as_strided((3,), (2,)) * 2,
        lambda x: x[1:].as_strided((4,), (1,), 0) * 2,
    ],
)
def test_as_strided_sees_the_memory_of_eager(model):
    assert_runs_like_eager(compile_partly(model), model, torch.randn(6, 4)[1:])


def test_pooling_a_channels_last_tensor_compiles():
    model = nn.AdaptiveAvgPool2d(1)
    assert_runs_like_eager(compile_fully(model), model, INPUTS["channels_last"]())


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)
    return old


def update_view(a, b):
    a[1:, ::2].mul_(b[1:, ::2])
    return a.t()


def read_before_write(a, b):
    late = opaque(opaque(b + 1) * 2) + a
    a.zero_()
    return late


@pytest.mark.parametrize("model", [swap, update_view, read_before_write, lambda a, b: a.add_(b)])
def test_inputs_are_updated_in_place(model):
    def run(function):
        torch.manual_seed(0)
        base, other = torch.randn(6, 4), torch.randn(4, 4)
        return [base, other, function(base[1:5], other)]

    actual, expected = run(compile_partly(model)), run(model)
    assert last_record().segments
    assert_same(actual, expected)
    assert sharing(actual) == sharing(expected)


def test_overlapping_inputs_see_each_others_updates():
    def model(a, b):
        a.add_(1)
        return b * 2

    ours, theirs = torch.arange(6.0), torch.arange(6.0)
    actual = compile_partly(model)(ours[:4], ours[2:])
    assert last_record().segments
    assert_same((actual, ours), (model(theirs[:4], theirs[2:]), theirs))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_buffer_is_updated_in_place(mode):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3, 3))

        def forward(self, x):
            self.total += x
            return x @ self.total

    with mode():
        ours, theirs, x = Counter(), Counter(), torch.randn(3, 3)
        compiled, address = compile_fully(ours), ours.total.data_ptr()
        for _ in range(3):
            assert_same((compiled(x), ours.total), (theirs(x), theirs.total))
    assert ours.total.data_ptr() == address


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch._neg_view(torch.randn(4, 4)),
        lambda: torch.randn(4, 4, dtype=torch.complex64).conj(),
        lambda: torch.randn(4, 4, dtype=torch.complex64).conj().imag,
        lambda: torch.eye(4).to_sparse(),
    ],
    ids=["negated", "conjugated", "imaginary", "sparse"],
)
def test_tensors_that_are_not_plain_give_eagers_answer(make):
    def model(x):
        return (x * 2).abs(), x.t() * 3

    compiled = torch.compile(model, backend="vitrify")
    assert_runs_like_eager(compiled, model, torch.randn(4, 4))
    x = make()
    torch.testing.assert_close(compiled(x), model(x))


def test_a_subclass_is_compiled_through_its_parts():
    x = TwoTensor(torch.randn(3), torch.randn(3))
    result = compile_fully(lambda x: x * 2 + 1)(x)
    assert_same((result.a, result.b), (x.a * 2 + 1, x.b * 2 + 1))


def test_a_tensor_without_memory_is_an_error():
    compiled, x = compile_fully(lambda x: x + 1), torch.ones(4)
    compiled(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no memory"):
        compiled(x)


@pytest.mark.parametrize(
    ("model", "bad"),
    [
        (lambda x, i: nn.functional.embedding(i, x), 4),
        (lambda x, i: x[i], -5),
        (lambda x, i: x[0].gather(0, i), 4),
        (lambda x, i: 7 // i, 0),
    ],
    ids=["embedding", "index", "gather", "division"],
)
def test_errors_are_those_of_eager(model, bad):
    compiled, x = compile_fully(model), torch.randn(4, 4)
    with pytest.raises((IndexError, RuntimeError)) as expected:
        model(x, torch.tensor([1, bad]))
    runs = vitrify.statistics().runs
    assert_runs_like_eager(compiled, model, x, torch.tensor([1, 2]))
    with pytest.raises(expected.type):
        compiled(x, torch.tensor([1, bad]))
    assert_runs_like_eager(compiled, model, x, torch.tensor([3, 1]))
    assert vitrify.statistics().runs == runs + 2
