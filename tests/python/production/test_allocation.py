"""Running out of memory is an error that can be caught, and a very large tensor is no error."""

import pytest
import torch
from serving import build, each_kind, frozen, in_child, run_python, save_perceptron
from torch import nn

import vitrify
from vitrify import _core


@each_kind
@pytest.mark.parametrize(
    "model",
    [lambda x: x.outer(x), lambda x: x.outer(x).sort(1).values.sum(0)],
    ids=["output", "temporary"],
)
def test_a_tensor_that_no_machine_could_hold(kind, model):
    any_length = {"dynamic_shapes": (({0: torch.export.Dim.DYNAMIC},),)}
    served = build(kind, model, torch.randn(8), **(any_length if kind == "program" else {}))
    for x in (torch.randn(5), torch.randn(6)):
        torch.testing.assert_close(served(x), model(x))
    with pytest.raises(MemoryError):
        served(torch.empty(1 << 23))
    torch.testing.assert_close(served(x), model(x))


LIMIT_MEMORY = """
import mmap, resource

def limit_memory(room):
    with open("/proc/self/statm") as sizes:
        used = int(sizes.read().split()[0]) * mmap.PAGESIZE
    _, most = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (most if room is None else used + room, most))
"""


@each_kind
def test_weights_that_cannot_be_prepared_leave_the_model_fit_for_use(kind):
    model, x = frozen(nn.Linear(2048, 2048)), torch.randn(2, 2048)
    served, expected, helpers = build(kind, model, x), model(x), {}
    exec(LIMIT_MEMORY, helpers)

    def check():
        served(x)
        vitrify.refresh(model)
        helpers["limit_memory"](4 << 20)
        with pytest.raises(MemoryError):
            served(x) if kind == "compiled" else served.refit(model.state_dict())
        helpers["limit_memory"](None)
        torch.testing.assert_close(served(x), expected)

    served(x)
    in_child(check)


def test_a_compile_that_runs_out_of_memory_is_tried_again(monkeypatch):
    def fail(*_):
        raise MemoryError

    served, x = torch.compile(lambda x: x.sinh() + 17, backend="vitrify"), torch.randn(3)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(_core, "compile", fail)
        served(x)
    runs = vitrify.statistics().runs
    torch.testing.assert_close(served(x), x.sinh() + 17)
    assert vitrify.statistics().runs == runs + 1


def test_loading_and_calling_survive_any_limit_on_memory(tmp_path):
    """The limits, in KiB, leave too little for LLVM, then enough for one thread or for more."""
    source = (
        LIMIT_MEMORY
        + """
import os, signal, sys, numpy, vitrify

load, x = vitrify.load, numpy.ones((64, 64), "float32")
for room in [*range(0, 32 << 10, 192), *(megabytes << 10 for megabytes in (34, 48, 80, 400, 600))]:
    if os.fork() == 0:
        signal.alarm(20)
        limit_memory(room << 10)
        try:
            load(sys.argv[1])(x)
        except MemoryError:
            os._exit(12)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    )
    save_perceptron(path := tmp_path / "model.vitrify")
    statuses = run_python(source, path, OMP_NUM_THREADS=3, VITRIFY_CACHE_MB=0).split()
    assert set(statuses) == {"0", "12"}, statuses
    assert statuses[-4:] == ["0"] * 4


@pytest.mark.slow
@each_kind
def test_tensors_of_more_than_2_to_the_31_elements(kind):
    def model(x, index, weight):
        flat = x.view(-1)
        return {
            "map": flat + 1,
            "total": flat.sum(),
            "position": flat.argmax(),
            "columns": x.amax(0),
            "rows": x.amax(1)[-1],
            "gathered": flat[index],
            "reversed": flat.flip(0)[:2].clone(),
            "strided": x.T[-1, -3:].clone(),
            "product": torch._int_mm(x, weight)[-1].clone(),
        }

    def scatter(x, index):
        x.view(-1).index_add_(0, index, torch.ones_like(index, dtype=torch.int8))
        return index + 1

    def call(function, *rest):
        """An export is checked against eager, which would widen so large a tensor several times."""
        sizes = {0: torch.export.Dim("rows", min=4)}, None, *[None] * len(rest)
        options = {"dynamic_shapes": (sizes,)} if kind == "program" else {}
        served = build(kind, function, x[:8].clone(), torch.arange(3), *rest, **options)
        return served(x, index, *rest)

    x, weight = torch.zeros(2**21 + 3, 1024, dtype=torch.int8), torch.ones(1024, 8).to(torch.int8)
    index = torch.tensor([0, 2**31, x.numel() - 1])
    x.view(-1)[index] = torch.tensor([1, 2, 3], dtype=torch.int8)
    results = call(model, weight)
    assert results["map"][index].tolist() == [2, 3, 4]
    assert results.pop("map").count_nonzero() == x.numel()
    assert {name: result.tolist() for name, result in results.items()} == {
        "total": 6,
        "position": x.numel() - 1,
        "columns": [2, *[0] * 1022, 3],
        "rows": 3,
        "gathered": [1, 2, 3],
        "reversed": [3, 0],
        "strided": [0, 0, 3],
        "product": [3] * 8,
    }
    call(scatter)
    assert x.view(-1)[index].tolist() == [2, 3, 4]
