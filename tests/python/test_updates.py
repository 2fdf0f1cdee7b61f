"""A write to an input happens where the input lies, and costs what it writes."""

import copy
import re
from pathlib import Path

import pytest
import torch
from checks import (
    assert_same,
    compile_fully,
    compile_partly,
    fallback_warnings,
    last_record,
    opaque,
)
from torch import nn
from torch.nn import functional

import vitrify
from vitrify import _core

pytestmark = pytest.mark.filterwarnings("ignore::vitrify.FallbackWarning")

CACHE = 2, 3, 512, 16
"""Layers, heads, positions and features."""


def assert_acts_like_eager(compiled, model, *inputs):
    ours, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
    with torch.no_grad():
        assert_same((compiled(*ours), ours), (model(*theirs), theirs))
    assert last_record().segments and last_record().declined is None


def assert_nothing_is_copied(folder, cache):
    """PyTorch copies nothing back, no segment has room for a copy, and none returns one."""
    calls = "".join(path.read_text() for path in folder.glob("*/*-calls.txt"))
    assert "segment" in calls and " = copy_" not in calls
    assert all(part.report.arena_bytes < cache.nbytes / 4 for part in last_record().segments)
    for graph in map(Path.read_text, folder.glob("*/*-input.txt")):
        for fresh in re.findall(r"^output (%\d+) strides \[.*\]$", graph, re.MULTILINE):
            assert str(cache.size(-2)) not in re.search(rf"^{fresh}: .* =", graph, re.MULTILINE)[0]


def by_index_copy(cache, new, at, _):
    cache.index_copy_(2, at, new)


def by_index(cache, new, at, _):
    cache[:, :, at] = new


def by_slice(cache, new, _, start):
    cache[:, :, start : start + new.size(2)] = new


def by_layer(cache, new, at, start):
    cache[0].index_copy_(1, at, new[0])
    cache[1, :2, start : start + new.size(2)] += new[1, :2]


def by_rows(cache, new, at, _):
    cache.view(-1, 16).index_copy_(0, at, new[0, 0])


def by_transposing(cache, new, at, _):
    cache.transpose(1, 2)[:, at] = new.transpose(1, 2)


def by_pages(cache, new, at, _):
    cache[1].view(-1, 16)[at + 700] = new[0, 0]


def by_sequence(cache, new, at, _):
    cache[1:][torch.arange(1), :, at[:1]] = new[:1, :, 0]


def by_suffix(cache, new, at, _):
    cache[:, :, 100::2].index_copy_(2, at % 200, new)


WRITES = [by_index_copy, by_index, by_slice, by_layer, by_rows, by_transposing]


@pytest.mark.parametrize(
    ("write", "dtype"),
    [(write, torch.float32) for write in (*WRITES, by_pages, by_sequence, by_suffix)]
    + [(write, torch.bfloat16) for write in WRITES],
)
def test_a_cache_is_updated_in_place(write, dtype, tmp_path):
    def step(cache, new, at, start):
        write(cache, new * 2, at, start)
        return cache.amax(2)

    compiled, cache = compile_fully(step, debug=tmp_path), torch.randn(CACHE).to(dtype)
    for start, count in ((0, 4), (4, 2), (6, 3), (511, 1)):
        new = torch.randn(2, 3, count, 16).to(dtype)
        assert_acts_like_eager(compiled, step, cache, new, torch.arange(count) + start, start)
        assert_nothing_is_copied(tmp_path, cache)


def test_an_index_outside_a_part_of_a_cache_raises_and_writes_nothing():
    def step(cache, new, at):
        cache[:4].index_copy_(0, at, new)

    cache = torch.zeros(8, 3)
    with pytest.raises(IndexError):
        compile_fully(step)(cache, torch.ones(1, 3), torch.tensor([4]))
    assert not cache.any()


def test_inputs_that_share_memory_but_no_storage_run_in_pytorch():
    def step(a, b):
        a.add_(1)
        return b * 2

    memory = torch.zeros(8).numpy()
    with fallback_warnings() as messages:
        result = compile_partly(step)(torch.from_numpy(memory), torch.from_numpy(memory))
    assert_same(result, torch.full((8,), 2.0))
    assert "overlaps" in messages[0]


def test_a_cache_stays_in_place_around_an_operation_of_pytorch(tmp_path):
    def step(cache, new, at):
        cache.index_copy_(2, at, new + 1)
        return opaque(cache)[:, :, :4] + cache[:, :, 1:5]

    cache, compiled = torch.randn(CACHE), compile_partly(step, debug=tmp_path)
    assert_acts_like_eager(compiled, step, cache, torch.randn(2, 3, 1, 16), torch.tensor([2]))
    assert len(last_record().segments) == 2
    assert " = copy_" not in next(tmp_path.glob("*/*-calls.txt")).read_text()


def test_a_static_cache_of_transformers_is_updated_in_place(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 50}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
    model = transformers.LlamaForCausalLM(config).eval()
    compiled = compile_fully(model, debug=tmp_path)
    ours, theirs = (transformers.StaticCache(config=config, max_cache_len=2048) for _ in range(2))
    with torch.no_grad():
        for cache in (ours, theirs):
            model(torch.tensor([[1, 2, 3]]), cache=cache)
        address = ours.layers[0].keys.data_ptr()
        for token in torch.tensor([4, 9, 7]).view(3, 1, 1):
            actual = compiled(token, cache=ours).logits
            assert_same(actual, model(token, cache=theirs).logits)
    assert ours.layers[0].keys.data_ptr() == address
    assert_same(*([(layer.keys, layer.values) for layer in c.layers] for c in (ours, theirs)))
    assert_nothing_is_copied(tmp_path, ours.layers[0].keys)


def shift(a, b):
    a[1:] = a[:-1].clone()
    return b + 1


def transpose(a, b):
    a.copy_(a.t().clone())
    return a @ b


def read_old_and_new(a, b):
    old = a * 1
    a[2] = b[0]
    return old @ a, old


def feed_each_other(a, b):
    a.add_(b @ a)
    b.sub_(a.t())
    return a.clone(), b


def old_value_outlives_the_segment(a, b):
    old = a.clone()
    a.mul_(2)
    return opaque(a) + old + opaque(opaque(b)) * a


def through_another_dtype(a, b):
    bits = a.view(torch.int32) + 1
    a.add_(b)
    return bits


@pytest.mark.parametrize(
    "model",
    [
        shift,
        transpose,
        read_old_and_new,
        feed_each_other,
        old_value_outlives_the_segment,
        through_another_dtype,
    ],
)
def test_old_values_are_read_before_they_are_overwritten(model):
    compiled = compile_partly(model)
    for size in (37, 40):
        a, b = torch.randint(-3, 4, (2, size, 2 * size)).float()
        assert_acts_like_eager(compiled, model, a[:, :size].clone(), b.clone()[:, ::2].t())


def test_a_result_with_the_inputs_new_value_has_its_own_memory():
    def model(a, b):
        y = b + 1
        a.copy_(y)
        torch.mul(y, 2, out=b)
        return y, a.clone(), b * 1, b[1:]

    a, b = torch.zeros(2, 5).unbind()
    results = compile_fully(model)(a, b)
    a.fill_(7), b.fill_(8)
    assert [result[0].item() for result in results] == [1, 1, 2, 8]


def test_a_write_counts_as_a_new_version():
    layer, x = nn.Linear(32, 32).requires_grad_(False), torch.randn(16, 32)
    forward = compile_fully(layer)
    forward(x)
    version = layer.weight._version
    compile_fully(lambda weight: weight[3, 5:6].add_(100))(layer.weight)
    assert layer.weight._version > version
    assert_same(forward(x), layer(x))


def test_an_index_out_of_range_writes_nothing_outside():
    compiled = compile_fully(lambda cache, at: cache.index_fill_(0, at, 1).sum())
    memory = torch.zeros(12, 4)
    for bad in (4, -5):
        with pytest.raises(IndexError):
            compiled(memory[4:8], torch.tensor([bad]))
    assert not memory.any()


def add_then_read(a, b):
    a.add_(1)
    return b * 2


@pytest.mark.parametrize("first", [(0, 4), (0, 2)], ids=["apart", "overlapping"])
def test_inputs_may_come_to_overlap_in_another_way(first):
    compiled = compile_partly(add_then_read)
    for starts in (first, (0, 4), (0, 1), (3, 1), (1, 3), first):
        ours, theirs = torch.arange(8.0), torch.arange(8.0)
        actual = compiled(*(ours[i : i + 4] for i in starts))
        assert_same((actual, ours), (add_then_read(*(theirs[i : i + 4] for i in starts)), theirs))


def test_parts_of_one_tensor_are_updated_each_in_place():
    def model(keys, values, new):
        keys[1], values[2] = new, new * 2
        return keys + values

    compiled = compile_fully(model)
    for _ in range(2):
        ours, new = torch.randn(5, 2, 19), torch.randn(19)
        theirs = ours.clone()
        assert_same((compiled(*ours.unbind(1), new), ours), (model(*theirs.unbind(1), new), theirs))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_fault_in_a_later_segment_never_repeats_a_write(dynamic, monkeypatch):
    class Faulty(_core.Runner):
        def __init__(self, graph, *rest, **named):
            super().__init__(graph, *rest, **named)
            self.fails = "tanh" in str(graph)

        def run(self, *arguments):
            if self.fails:
                raise _core.InternalError("a planted fault")
            return super().run(*arguments)

    def model(count):
        return functional.tanh(opaque(count.add_(1)))

    monkeypatch.setattr(_core, "Runner", Faulty)
    compiled, count = compile_partly(model, dynamic), torch.zeros(3)
    if dynamic:
        with fallback_warnings() as messages:
            assert_same(compiled(count), model(torch.zeros(3)))
        assert "a planted fault" in messages[-1]
    else:
        with pytest.raises(RuntimeError, match="after it had updated an input") as raised:
            compiled(count)
        assert not isinstance(raised.value, vitrify.CompilationError)
    assert count.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "part", [(slice(None), slice(1, 5)), (slice(1, None), slice(None, None, 2))]
)
def test_a_view_of_a_written_input_shows_its_elements_at_every_shape(part):
    def model(x):
        x /= 2
        return x.view(len(x), -1), x[1:, 1:].t()

    compiled = compile_fully(model)
    for rows, columns in ((4, 6), (5, 6), (7, 8), (6, 10)):
        ours = torch.randn(rows, columns)
        theirs, runs = ours.clone(), vitrify.statistics().runs
        actual, expected = compiled(ours[part]), model(theirs[part])
        assert_same((actual, ours), (expected, theirs))
        assert vitrify.statistics().runs > runs
        assert actual[1].data_ptr() - ours.data_ptr() == expected[1].data_ptr() - theirs.data_ptr()


def test_blocks_of_one_matrix_that_overlap_at_a_corner_see_each_others_writes():
    ours, theirs = torch.ones(16, 16), torch.ones(16, 16)
    with fallback_warnings() as messages:
        actual = compile_partly(add_then_read)(ours[:3, :4], ours[2:5, 2:6])
    assert_same((actual, ours), (add_then_read(theirs[:3, :4], theirs[2:5, 2:6]), theirs))
    assert all("overlaps" in message for message in messages)
