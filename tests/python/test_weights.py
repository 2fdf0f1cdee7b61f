"""Prepared weights follow the model's own, and go when it goes."""

import copy
import ctypes

import pytest
import torch
from checks import assert_runs_like_eager, assert_same, compile_fully, last_record
from footprint import prepared_bytes
from torch import nn

import vitrify


def build():
    model = nn.Sequential(
        nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 256)
    )
    model[1].running_mean.normal_()
    return model.eval()


def example():
    return torch.randn(16, 4, 6, 6)


def step(model, **settings):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.Adam(model.parameters(), lr=0.01, **settings).step()


def update_statistics(model):
    with torch.no_grad():
        model.train()(example())
    model.eval()


def edit_one_element(model):
    with torch.no_grad():
        model[4].weight[77, 33] += 5


CHANGES = {
    "load_state_dict": lambda m: m.load_state_dict(build().state_dict()),
    "assign": lambda m: m.load_state_dict(build().state_dict(), assign=True),
    "step": step,
    "fused_step": lambda m: step(m, fused=True),
    "new_parameter": lambda m: setattr(m[4], "weight", nn.Parameter(m[4].weight * 2)),
    "new_data": lambda m: setattr(m[0].weight, "data", m[0].weight.data * 2),
    "lora": lambda m: m[4].weight.data.add_(torch.randn(256, 2) @ torch.randn(2, 128) / 50),
    "statistics": update_statistics,
    "one_element": edit_one_element,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen_without_compiling(change):
    model, x = build(), example()
    compiled = compile_fully(model)
    before = assert_runs_like_eager(compiled, model, x)
    graphs, size = vitrify.statistics().graphs, prepared_bytes()
    CHANGES[change](model)
    assert not torch.allclose(assert_runs_like_eager(compiled, model, x), before)
    assert (vitrify.statistics().graphs, prepared_bytes()) == (graphs, size)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.to(memory_format=torch.channels_last),
        lambda m: setattr(m[4].weight, "data", m[4].weight.data.t().contiguous().t()),
        lambda m: setattr(m[0].weight, "data", m[0].weight.data.transpose(2, 3)),
        lambda m: m.double(),
    ],
    ids=["channels_last", "strides", "same_address", "dtype"],
)
def test_a_weight_may_change_its_layout(change):
    model, x = build(), example()
    compiled = compile_fully(model)
    assert_runs_like_eager(compiled, model, x)
    change(model)
    assert_runs_like_eager(compiled, model, x.to(model[0].weight.dtype))


def test_weights_are_checked_even_where_dynamo_skips_its_guards():
    model, x = build(), example()
    # With a filter the guards are Dynamo's. Vitrify's own are never skipped.
    compiled = compile_fully(model, guard_filter_fn=lambda guards: [True] * len(guards))
    assert_runs_like_eager(compiled, model, x)
    with torch.compiler.set_stance(skip_guard_eval_unsafe=True):
        model[4].weight.data = torch.randn(128, 256).t() / 10
        assert_runs_like_eager(compiled, model, x)
        model[0].weight.data = model[0].weight.data.transpose(2, 3)
        assert_runs_like_eager(compiled, model, x)
        model[4].weight.data = torch.randn(3, 128)
        with torch.no_grad(), pytest.raises(RuntimeError, match=r"traced a tensor as .*256, 128"):
            compiled(x)


def test_refresh_covers_a_write_through_an_old_address():
    model, other, x = build(), build(), example()
    start = prepared_bytes()
    compiled = compile_fully(model)
    assert_runs_like_eager(compile_fully(other), other, x)
    others_share = prepared_bytes() - start
    element = ctypes.c_float.from_address(model[4].weight[77, 33].data_ptr())
    assert_runs_like_eager(compiled, model, x)
    element.value += 5
    vitrify.refresh(compiled)
    assert prepared_bytes() == start + others_share
    assert_runs_like_eager(compiled, model, x)
    with pytest.raises(TypeError, match="a module or a tensor"):
        vitrify.refresh("model")


def test_prepared_weights_go_with_their_model():
    start, model = prepared_bytes(), build()
    assert_runs_like_eager(compile_fully(model), model, example())
    assert prepared_bytes() > start
    del model
    assert prepared_bytes() == start


def test_instances_share_code_and_keep_their_own_weights():
    first, x = build(), example()
    second = copy.deepcopy(first)
    step(second)
    assert_runs_like_eager(compile_fully(first), first, x)
    programs = vitrify.statistics().programs
    for model in (second, first, second):
        assert_runs_like_eager(compile_fully(model), model, x)
    assert vitrify.statistics().programs == programs


def test_a_model_made_under_inference_mode_is_frozen():
    with torch.inference_mode():
        model, x = build(), example()
        compiled = compile_fully(model)
        assert_runs_like_eager(compiled, model, x)
        assert last_record().segments[0].report.prepared_weights > 0
        model.load_state_dict(build().state_dict())
        assert_runs_like_eager(compiled, model, x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_cache_that_is_written_elsewhere_is_never_stale(mode):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.keys = torch.randn(256, 256)

        def forward(self, query):
            return query @ self.keys

    with mode():
        model, query = Reader(), torch.eye(256)
        compiled = compile_fully(model)
        for row in (3, 101, 254):
            model.keys[row, 17] += 1
            assert_same(compiled(query), model.keys)


def test_a_fused_step_that_changes_one_column_is_seen():
    model = nn.Linear(500, 64, bias=False)
    x = nn.functional.one_hot(torch.tensor([77]), 500).float()
    compiled = compile_fully(model)
    assert_runs_like_eager(compiled, model, x)
    model(x).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.5, fused=True).step()
    assert_runs_like_eager(compiled, model, x)


@torch.inference_mode()
def test_a_write_by_one_graph_is_seen_by_another_under_inference_mode():
    model = nn.Module()
    model.register_buffer("rows", torch.zeros(4096))
    put = compile_fully(lambda at, new: model.rows.view(256, 16).index_copy_(0, at, new))
    total = compile_fully(lambda x: (x @ model.rows.view(256, 16).T).sum())
    for count, row in enumerate((3, 5, 7), 1):
        put(torch.tensor([row]), torch.ones(1, 16))
        assert total(torch.ones(1, 16)) == 16 * count
