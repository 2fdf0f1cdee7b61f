"""Each heavy operation races PyTorch's kernel. The times are made up, and all else is real."""

import gc

import pytest
import standin_control
import torch
import torch.nn.functional as F
from checks import last_record
from gpu_checks import assert_near, check, compile_on_gpu, kernels_of, on_gpu
from torch import nn, randn

import vitrify
from vitrify.execution.gpu import library, race, timing

pytestmark = [pytest.mark.caching, pytest.mark.usefixtures("no_gradients")]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(8, 16, 3, padding=1)
        self.query, self.key, self.out = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        tokens = self.convolution(x).relu().flatten(2).mT.contiguous()
        q, k = (f(tokens).unflatten(2, (2, 8)).transpose(1, 2) for f in (self.query, self.key))
        mask = torch.arange(k.shape[2], device=x.device)[None] % 3 > 0
        mixed = F.scaled_dot_product_attention(q, k, k, mask).transpose(1, 2).flatten(2)
        return self.out(mixed) + tokens


def images(batch=2):
    return randn(batch, 8, 4, 5)


def races():
    return [each for segment in last_record().segments for each in segment.races]


@pytest.fixture
def times(monkeypatch, tmp_path):
    """Sets those of the two sides' steps. A program from another test would have its choices."""
    real, given = timing.time_steps, {"calls": 0}

    def time_steps(calls, device):
        assert all(real(calls, device))
        given["calls"] += 1
        return given["ours"], given["theirs"]

    monkeypatch.setenv("VITRIFY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("vitrify.execution.programs._programs", {})
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(timing, "time_steps", time_steps)
    return given


def raced(dtype=torch.float16):
    tolerance = 8 * torch.finfo(torch.float16).eps if dtype == torch.float16 else None
    compiled = check(Block(), (images(),), dtype=dtype, tolerance=tolerance, gpu_kernels="fastest")
    return [text.split()[0] for text in kernels_of(compiled, on_gpu(images().to(dtype)))]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("theirs", "winner"), [(1.0, "pytorch"), (3.0, "vitrify")])
def test_the_faster_is_kept(times, theirs, winner, dtype):
    times |= {"ours": [2.0], "theirs": [theirs, 0.1]}
    kernels = raced(dtype)
    assert [each.operation.split()[0] for each in races()] == [
        "convolution",
        "matmul",
        "attention",
        "matmul",
    ]
    assert {each.winner for each in races()} == {winner}
    assert kernels.count("library") == (4 if winner == "pytorch" else 0)


def test_a_gain_of_a_few_microseconds_is_none(times):
    times |= {"ours": [5e-6], "theirs": [2e-6, 0.0]}
    assert "library" not in raced()


def test_pytorch_multiplies_a_lone_row_that_pooling_left():
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000))
    x = torch.randn(1, 2048, 2, 2)
    compiled = check(model, (x,), dtype=torch.float16, gpu_kernels="pytorch")
    assert any("library" in text for text in kernels_of(compiled, on_gpu(x.half())))


def test_pytorch_is_charged_only_for_an_epilogue_that_is_there(times):
    times |= {"ours": [2.0], "theirs": [1.0, 5.0]}
    raced()
    assert [each.winner for each in races()] == ["vitrify", "pytorch", "pytorch", "vitrify"]


def test_a_later_compile_keeps_the_choice_without_a_race(times, monkeypatch):
    times |= {"ours": [2.0], "theirs": [1.0, 0.0]}
    first = raced()
    torch.compiler.reset()
    monkeypatch.setattr("vitrify.execution.programs._programs", {})
    times |= {"ours": [0.1], "calls": 0}
    assert raced() == first and times["calls"] == 0


def test_a_disagreement_keeps_pytorchs_kernel_and_is_reported(times, monkeypatch):
    def faulty(referee, contest, ours, theirs):
        return real(referee, contest, lambda *x: [ours(*x)[0].roll(1, -1)], theirs)

    real = race.Referee._race
    monkeypatch.setattr(race.Referee, "_race", faulty)
    with pytest.warns(vitrify.AccuracyWarning, match="disagrees with PyTorch's"):
        assert raced().count("library") == 4
    assert all(each.disagrees for each in races())


def test_a_kernel_of_pytorchs_that_fails_leaves_ours(times, monkeypatch):
    def failing(*_):
        raise RuntimeError("no engine was found")

    times |= {"ours": [2.0], "theirs": [1.0, 0.0]}
    monkeypatch.setitem(library._FUNCTIONS, "convolution", failing)
    assert raced().count("library") == 3 and "no engine was found" in races()[0].note


def test_a_race_leaves_the_random_numbers_alone(times):
    times |= {"ours": [1.0], "theirs": [2.0, 0.0]}
    state = torch.cuda.get_rng_state()
    raced()
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_a_pinned_choice_times_nothing_and_serves_every_size(times):
    calls = [(images(batch),) for batch in (2, 3, 5)]
    check(Block(), *calls, dynamic=True, gpu_kernels="pytorch")
    assert times["calls"] == 0 and {each.note for each in races()} == {"pinned"}


def test_pytorchs_kernels_are_part_of_the_graph():
    model = Block()
    twin = on_gpu(model)
    compiled = compile_on_gpu(twin, gpu_kernels="pytorch")
    for step in range(8):
        if step == 4:
            model.convolution.weight.neg_(), twin.convolution.weight.neg_()
        x = images()
        assert_near(compiled(on_gpu(x)), model(x))
    if standin_control.is_active():
        standin_control.reset_counters()
        compiled(on_gpu(x))
        counts = standin_control.counters()
        assert (counts.launches, counts.graph_launches) == (0, 1)


def test_programs_share_a_streams_pool_until_the_last_has_gone():
    def replayed():
        compiled = compile_on_gpu(on_gpu(Block()), gpu_kernels="pytorch")
        for _ in range(8):
            compiled(on_gpu(x))
        return compiled

    def forget():
        torch.compiler.reset()
        gc.collect()

    forget()
    x = images()
    first = replayed()
    (pool,) = [graph.pool() for graph in library._pools.values()]
    second = compile_on_gpu(lambda a: (a @ a).relu().softmax(0) @ a, gpu_kernels="pytorch")
    square = on_gpu(torch.randn(16, 16))
    for _ in range(8):
        second(square)
    assert [graph.pool() for graph in library._pools.values()] == [pool]
    del first, second
    forget()
    assert not library._pools


def test_a_capture_that_fails_leaves_plain_launches(monkeypatch):
    def refuses_captures(*tensors):
        if torch.cuda.is_current_stream_capturing():
            refusals.append(tensors)
            raise RuntimeError("it cannot be captured")
        real(*tensors)

    real, refusals = library._FUNCTIONS["matmul"], []
    monkeypatch.setitem(library._FUNCTIONS, "matmul", refuses_captures)
    model = Block()
    compiled, x = compile_on_gpu(on_gpu(model), gpu_kernels="pytorch"), images()
    for _ in range(8):
        assert_near(compiled(on_gpu(x)), model(x))
    assert len(refusals) == 3 and torch.rand(1, device="cuda") < 1


def test_explain_shows_who_won(times):
    times |= {"ours": [2e-3], "theirs": [1e-3, 5e-3]}
    report = str(vitrify.explain(on_gpu(Block()), [on_gpu(images())], gpu="vitrify"))
    assert (
        "Races with PyTorch's kernels" in report and "PyTorch's" in report and "2.00 ms" in report
    )
