"""What runs in PyTorch, in which order, and what the user hears of it."""

import pytest
import torch
from checks import (
    OPAQUE,
    assert_runs_like_eager,
    assert_same,
    compile_fully,
    compile_partly,
    fallback_warnings,
    last_record,
    left_to_torch,
    opaque,
)
from torch import nn

import vitrify
from vitrify import _core

pytestmark = pytest.mark.filterwarnings("ignore::vitrify.FallbackWarning")

events = []


@torch.library.custom_op("vitrify_tests::tally", mutates_args=("total",))
def tally(total: torch.Tensor, x: torch.Tensor, label: str) -> None:
    events.append(label)
    total.mul_(2).add_(x)


@torch.library.custom_op("vitrify_tests::misdescribed", mutates_args=())
def misdescribed(x: torch.Tensor, how: str) -> torch.Tensor:
    """Its fake implementation promises a contiguous tensor like the operand."""
    return {
        "transposed": x.t().contiguous().t(),
        "gaps": x.repeat_interleave(2, 1)[:, ::2],
        "negated": torch._neg_view(-x),
        "smaller": x[:1].clone(),
        "narrower": x.half(),
    }[how]


misdescribed.register_fake(lambda x, how: x.new_empty(x.shape))


@torch.library.custom_op("vitrify_tests::strides_of", mutates_args=())
def strides_of(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor([*x.stride(), x.storage_offset()])


strides_of.register_fake(lambda x: x.new_empty(x.dim() + 1, dtype=torch.int64))


def test_parallel_branches_share_their_segments():
    def model(x):
        return sum(opaque(x * k).relu() for k in (2, 3, 4))

    assert_runs_like_eager(compile_partly(model), model, torch.randn(4, 5))
    assert left_to_torch() == [OPAQUE] * 3
    assert len(last_record().segments) == 2


def test_a_value_reaches_a_segment_after_the_next():
    def model(x):
        early = x.exp()
        return opaque(opaque(early + 1) * 3) + early.t().t(), early

    assert_runs_like_eager(compile_partly(model), model, torch.randn(4, 5))
    assert len(last_record().segments) == 3


def test_weights_are_prepared_in_the_segment_that_uses_them():
    layer = nn.Linear(32, 32)

    def model(x):
        return opaque(x) @ (layer.weight * 2).t()

    assert_runs_like_eager(compile_partly(model), model, torch.randn(16, 32))
    (segment,) = last_record().segments
    assert segment.report.prepared_weights > 0


def test_torch_may_read_what_was_computed_from_weights_alone():
    layer = nn.Linear(4, 4)

    def model(x):
        return opaque(layer.weight * 2) + x, layer.bias + 1

    assert_runs_like_eager(compile_partly(model), model, torch.randn(4, 4))


def test_operations_with_side_effects_keep_their_order():
    def model(total, x):
        before = total + 1
        tally(total, opaque(x.exp()), "first")
        between = total * 3
        tally(total, x, "second")
        return before, between, total - 1

    x, ours, theirs = torch.randn(3), torch.ones(3), torch.ones(3)
    events.clear()
    actual = compile_partly(model)(ours, x)
    assert events == ["first", "second"]
    assert last_record().segments
    assert_same((actual, ours), (model(theirs, x), theirs))


def test_a_seeded_model_draws_eagers_numbers():
    def model(x):
        late = torch.rand_like(opaque(x + 1) * 2)
        return late + torch.randn(4), torch.rand(3)

    compiled, x = compile_partly(model), torch.ones(4)
    torch.manual_seed(1)
    actual = compiled(x)
    assert last_record().segments
    torch.manual_seed(1)
    assert_same(actual, model(x))


def test_every_kind_of_draw_keeps_its_place_in_the_sequence():
    def model(x):
        kept = nn.functional.dropout(x + 1, 0.5)
        torch.rand(5)
        noise = (x * 2).normal_() + torch.empty_like(x).uniform_(-1, 1)
        chosen = torch.multinomial(x.softmax(1), 2)
        return (
            kept,
            noise,
            chosen,
            x[torch.randperm(4)],
            torch.bernoulli(x.sigmoid()),
            torch.randint(9, (3,)),
        )

    compiled, x = compile_partly(model), torch.randn(4, 20)
    for seed in (1, 2):
        torch.manual_seed(seed)
        actual = compiled(x), torch.rand(1)
        assert last_record().segments
        torch.manual_seed(seed)
        assert_same(actual, (model(x), torch.rand(1)))


def test_torch_gets_the_strides_of_eager():
    def model(x):
        y = (x + 1).permute(2, 0, 1)
        return [strides_of(view) for view in (y, y[1:, :, ::2], y[:1].expand(7, -1, -1), x[1])]

    assert_runs_like_eager(compile_partly(model), model, torch.randn(2, 6, 4))


@pytest.mark.parametrize("how", ["transposed", "gaps", "negated"])
def test_a_result_with_other_strides_than_traced_is_read_rightly(how):
    def model(x):
        y = misdescribed(x, how)
        return y + 1, opaque(y[1:])

    x = torch.randn(3, 4)
    torch.testing.assert_close(compile_partly(model)(x), (x + 1, opaque(x[1:])))
    assert last_record().segments


@pytest.mark.parametrize("how", ["smaller", "narrower"])
def test_a_result_of_another_type_than_traced_starts_a_pure_call_again(how):
    def model(x):
        return misdescribed(x, how) + 1

    x = torch.randn(3, 4)
    with fallback_warnings() as messages:
        assert_same(compile_partly(model)(x), model(x))
    assert "fake implementation" in messages[-1]
    with pytest.raises(RuntimeError, match="fake implementation"):
        compile_partly(lambda x: model(x.add_(1)))(x)


def test_small_blocks_stay_in_torch():
    def model(x):
        return opaque(opaque(x.exp()).neg().view(-1)).abs().sqrt() + 1

    assert_runs_like_eager(compile_partly(model, min_block_size=2), model, torch.randn(2, 3))
    assert left_to_torch() == ["aten.exp.default", OPAQUE, "aten.neg.default", OPAQUE]
    assert len(last_record().segments) == 1


def test_a_small_graph_is_no_island():
    assert_runs_like_eager(compile_fully(torch.relu, min_block_size=5), torch.relu, torch.randn(3))


def test_each_model_warns_once():
    def build(mode):
        def model(x):
            y = opaque(opaque(x + 1))
            torch._dynamo.graph_break()
            return opaque(y * 2)

        return torch.compile(model, backend="vitrify", mode=mode)

    with fallback_warnings() as messages:
        for model in (build("default"), build("reduce-overhead")):
            for size in (2, 3, 4):
                model(torch.ones(size))
    assert len(messages) == 2
    assert f"2 operations to PyTorch:\n  {OPAQUE} (2 times)" in messages[0]
    assert "y = opaque(opaque(x + 1))" in messages[0]


def test_a_model_that_compiles_fully_does_not_warn():
    with fallback_warnings() as messages:
        assert_runs_like_eager(compile_partly(torch.relu), torch.relu, torch.randn(3))
    assert messages == []


def test_require_full_compilation_names_each_operation_reason_and_line():
    def model(x):
        y = opaque(x)
        return y.to(torch.float8_e5m2)

    with pytest.raises(Exception, match="require_full_compilation") as raised:
        compile_fully(model)(torch.ones(4))
    assert isinstance(raised.value.inner_exception, vitrify.CompilationError)
    message, line = str(raised.value), model.__code__.co_firstlineno
    assert f"{OPAQUE} has no lowering\n    at {__file__}:{line + 1}: y = opaque(x)" in message
    assert f"torch.float8_e5m2 is not supported\n    at {__file__}:{line + 2}" in message


def test_a_fault_in_the_compiler_falls_back_whole(monkeypatch):
    def broken(*_):
        raise _core.InternalError("a planted fault")

    def model(x):
        return x.mul_(2) + 1

    monkeypatch.setattr(_core, "compile", broken)
    x = torch.ones(7, 3)
    with fallback_warnings() as messages:
        assert_same((compile_partly(model)(x), x), (torch.full((7, 3), 3.0), torch.ones(7, 3) * 2))
    (message,) = messages
    assert "InternalError: a planted fault" in message
    assert __file__ in message
    with pytest.raises(Exception, match=r"require_full_compilation.*a planted fault"):
        compile_fully(model)(x)


def test_a_fault_names_the_operation_and_its_line(monkeypatch):
    def fails_on_tanh(graph, *settings, compile=_core.compile):
        if "tanh" in str(graph):
            raise _core.InternalError("a planted fault")
        return compile(graph, *settings)

    def model(x):
        y = (x + 1).t().exp()
        z = y.tanh()
        return (z * y).sum(0), z.max(1)

    monkeypatch.setattr(_core, "compile", fails_on_tanh)
    x = torch.randn(3, 4)
    with fallback_warnings() as messages:
        assert_same(compile_partly(model)(x), model(x))
    (message,) = messages
    assert "compiling aten.tanh.default failed with InternalError: a planted fault" in message
    assert f"{__file__}:{model.__code__.co_firstlineno + 2}: z = y.tanh()" in message


def test_a_fault_during_a_call_falls_back_for_that_call(monkeypatch):
    class Faulty(_core.Runner):
        def run(self, size, x):
            if size > 4:
                raise _core.InternalError("a planted fault")
            return super().run(size, x)

    def model(x):
        return x.mul_(2) + 1

    monkeypatch.setattr(_core, "Runner", Faulty)
    compiled, runs = compile_partly(model, dynamic=True), vitrify.statistics().runs
    with fallback_warnings() as messages:
        for size in (3, 5, 6, 4):
            x = torch.ones(size)
            assert (compiled(x).tolist(), x.tolist()) == ([3] * size, [2] * size)
    assert vitrify.statistics().runs == runs + 2
    (message,) = messages
    assert "a planted fault" in message
    with pytest.raises(vitrify.CompilationError, match="a planted fault"):
        compile_fully(model, dynamic=True)(torch.ones(5))


def test_a_warning_points_at_the_call_of_the_model():
    with pytest.warns(vitrify.FallbackWarning) as caught:
        compile_partly(lambda x: opaque(x))(torch.ones(2))
    assert caught.pop(vitrify.FallbackWarning).filename == __file__


CALLS = []


@torch.library.custom_op("vitrify_tests::counted", mutates_args=())
def counted(x: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    CALLS.append(dtype)
    return x.to(dtype) + 1


counted.register_fake(lambda x, dtype=torch.float32: torch.empty_like(x, dtype=dtype))


def test_a_custom_operation_may_have_a_dtype_as_a_default():
    def model(x):
        return counted(x.exp()).sin()

    assert_runs_like_eager(compile_partly(model), model, torch.randn(3).double())
    assert left_to_torch() == ["vitrify_tests.counted.default"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_fault_in_the_core_repeats_no_custom_operation_and_no_draw(dynamic, monkeypatch):
    class Faulty(_core.Runner):
        def __init__(self, graph, *rest, **named):
            super().__init__(graph, *rest, **named)
            self.fails = "atanh" in str(graph)

        def run(self, *arguments):
            if self.fails:
                raise _core.InternalError("a planted fault")
            return super().run(*arguments)

    def model(x, total):
        y = (counted(x.exp()) + torch.rand_like(x)).t().reshape(-1).sigmoid().atanh()
        total += y.sum()
        return y[1:] * x.shape[0], y.view(-1, x.shape[0]).max(1).indices

    def outcome(function):
        torch.manual_seed(1)
        CALLS.clear()
        total = torch.ones(2)
        return function(x, total), total, len(CALLS), torch.rand(1)

    monkeypatch.setattr(_core, "Runner", Faulty)
    x = torch.randn(3, 5)
    with fallback_warnings() as messages:
        assert_same(outcome(compile_partly(model, dynamic)), outcome(model))
    assert "a planted fault" in messages[-1]
