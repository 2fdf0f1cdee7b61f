"""A write to one element of a weight is seen at the next call, wherever the weight lies."""

import random
import threading
import time

import pytest
import torch
from checks import compile_fully
from torch import nn

import vitrify
from vitrify import _core
from vitrify._torch import storage
from vitrify.execution import writes

pytestmark = pytest.mark.usefixtures("no_gradients")

SIZE = 192
EYE = torch.eye(SIZE)


def reloaded(path, **keywords):
    torch.save(torch.randn(SIZE, SIZE), path)
    return torch.load(path, **keywords)


def from_safetensors(path):
    library = pytest.importorskip("safetensors.torch")
    library.save_file({"a": torch.randn(5), "w": torch.randn(SIZE, SIZE)}, path)
    return library.load_file(path)["w"]


def held(view):
    return lambda: view


PLACES = {
    "allocated": lambda path: torch.randn(SIZE, SIZE),
    "loaded": reloaded,
    "mapped": lambda path: reloaded(path, mmap=True),
    "safetensors": from_safetensors,
    "numpy": lambda path: torch.from_numpy(torch.randn(SIZE, SIZE).numpy().copy()),
    "shared": lambda path: torch.randn(SIZE, SIZE).share_memory_(),
    "flat": lambda path: torch.randn(3, SIZE, SIZE)[1],
}

# Each is given the weight before the first call, and gives what to write to.
WAYS = {
    "data": lambda weight: lambda: weight.data,
    "older_view": lambda weight: held(weight.data[:]),
    "numpy": lambda weight: lambda: weight.detach().numpy(),
    "older_array": lambda weight: held(weight.detach().numpy()),
}


def layer_on(weight):
    layer = nn.Linear(SIZE, SIZE, bias=False)
    layer.weight = nn.Parameter(weight)
    return layer


def assert_current(compiled, layer):
    assert torch.equal(compiled(EYE).T, layer.weight)


@pytest.fixture
def hashed(monkeypatch):
    """The size of each span that is hashed."""
    sizes, usual = [], _core.hash_contents
    monkeypatch.setattr(_core, "hash_contents", lambda *x: sizes.append(x[1]) or usual(*x))
    monkeypatch.setattr(writes, "SETTLING_SECONDS", 0)
    return sizes


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.filterwarnings("ignore:offload_weights leaves")
def test_one_element_is_seen(place, offload, tmp_path):
    draw = random.Random(0)
    for name, way in WAYS.items():
        layer = layer_on(PLACES[place](tmp_path / name))
        target = way(layer.weight)
        compiled = compile_fully(layer, offload_weights=offload and tmp_path)
        for _ in range(4):
            assert_current(compiled, layer)
            assert_current(compiled, layer)
            target()[draw.randrange(SIZE), draw.randrange(SIZE)] += 1
        assert_current(compiled, layer)


def test_a_write_by_another_process_is_seen():
    layer = layer_on(torch.randn(SIZE, SIZE).share_memory_())
    compiled = compile_fully(layer)
    assert_current(compiled, layer)
    child = torch.multiprocessing.get_context("fork").Process(target=layer.weight.data[7, 7].zero_)
    child.start()
    child.join()
    assert layer.weight[7, 7] == 0
    assert_current(compiled, layer)


@torch.inference_mode()
def test_a_weight_that_counts_no_writes_is_followed():
    layer = nn.Linear(SIZE, SIZE, bias=False)
    compiled = compile_fully(layer)
    assert_current(compiled, layer)
    layer.weight[7, 7] = 0
    assert_current(compiled, layer)


@pytest.mark.parametrize("place", ["allocated", "loaded", "flat", "mapped", "safetensors"])
def test_a_usual_weight_is_not_read_to_be_checked(place, tmp_path, hashed):
    layer = layer_on(PLACES[place](tmp_path / "weight"))
    compiled = compile_fully(layer)
    for _ in range(2):
        compiled(EYE)
    if storage.is_unwritten is torch._C._is_cow_tensor and place in ("mapped", "safetensors"):
        pytest.skip("this PyTorch marks only its own memory")
    assert hashed
    hashed.clear()
    compiled(EYE)
    assert not hashed


def test_a_pointer_that_wrote_nothing_costs_one_hash_and_no_preparing(hashed):
    weight = torch.randn(SIZE, SIZE)
    before = writes.generation(weight)
    weight.data_ptr()
    assert writes.generation(weight) == writes.generation(weight) == before
    assert hashed == [weight.nbytes] * 2


def test_a_write_that_began_before_the_mark_was_put_back_is_seen():
    layer, began, goes_on = layer_on(torch.randn(SIZE, SIZE)), [], []
    compiled = compile_fully(layer)
    assert_current(compiled, layer)

    def write():
        # As a kernel does, it takes its pointer once.
        elements = torch.from_dlpack(layer.weight.data)
        elements[0] = 1
        began.append(True)
        while not goes_on:
            time.sleep(0.001)
        elements[1] = 2

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writes, "SETTLING_SECONDS", 600)
        (writer := threading.Thread(target=write)).start()
        while not began:
            time.sleep(0.001)
        for _ in range(3):
            assert_current(compiled, layer)
        goes_on.append(True)
        writer.join()
        assert_current(compiled, layer)


def test_copies_that_overlap_calls_leave_nothing_stale():
    layer, values = layer_on(torch.randn(SIZE, SIZE)), torch.randn(2, SIZE, SIZE)
    compiled = compile_fully(layer)
    compiled(EYE)

    def flip():
        for turn in range(200):
            layer.weight.data.copy_(values[turn % 2])

    for _ in range(20):
        (writer := threading.Thread(target=flip)).start()
        while writer.is_alive():
            compiled(EYE)
        assert_current(compiled, layer)


def test_explain_says_what_is_hashed_in_every_call():
    assert vitrify.explain(layer_on(torch.randn(SIZE, SIZE)), (EYE,)).memory.hashed == 0
    report = vitrify.explain(layer_on(torch.randn(SIZE, SIZE).share_memory_()), (EYE,))
    assert report.memory.hashed == EYE.nbytes
    assert "Every call checks" in str(report)


@pytest.mark.parametrize("calls_first", [True, False])
@pytest.mark.parametrize("changed", ["weight", "bias"])
def test_calibrated_scales_go_with_the_weights_that_they_were_for(calls_first, changed):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), torch.randn(300, 64)
    vitrify.compile(model, quantization="int8sq", calibration=[x], require_full_compilation=True)
    if calls_first:
        model(x)
        model[0].weight.data_ptr()
        model(x)
        assert {x.scheme for x in vitrify.statistics().records[-1].segments[0].layers} == {"int8sq"}
    getattr(model[0], changed).data.mul_(50)
    with pytest.warns(vitrify.AccuracyWarning, match="changed since the calibration"):
        actual = model(x)
    expected = vitrify.restore(model)(x)
    assert (actual - expected).norm() < 0.03 * expected.norm()
