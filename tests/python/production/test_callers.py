"""Many threads call at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from serving import build, each_kind, perceptron

import vitrify

CALLERS = 8


def at_once(work):
    """Calls `work(number)` on each of eight threads, which all start together."""
    start = threading.Barrier(CALLERS)
    with ThreadPoolExecutor(CALLERS) as pool:
        return list(pool.map(lambda number: (start.wait(), work(number))[1], range(CALLERS)))


def assert_serves_at_once(served, model):
    inputs = [torch.randn(rows, 64) for rows in (2, 3, 7, 16, 33, 64, 90, 200)]
    expected = [model(x) for x in inputs]

    def call(number):
        for turn in range(number, number + 24):
            torch.testing.assert_close(served(inputs[turn % 8]), expected[turn % 8])

    at_once(call)


@each_kind
def test_eight_threads_with_different_shapes_share_the_first_call(kind):
    model, runs = perceptron(), vitrify.statistics().runs
    assert_serves_at_once(build(kind, model, torch.randn(64, 64), most_rows=200), model)
    if kind == "compiled":
        assert vitrify.statistics().runs == runs + CALLERS * 24


def test_eight_threads_share_the_first_call_of_a_model_compiled_in_place():
    model, twin, runs = perceptron(), perceptron(), vitrify.statistics().runs
    twin.load_state_dict(model.state_dict())
    assert_serves_at_once(vitrify.compile(twin, require_full_compilation=True), model)
    assert vitrify.statistics().runs == runs + CALLERS * 24


def test_eight_threads_share_the_calibration_of_a_quantized_model():
    model, x = perceptron(), torch.randn(64, 64)
    served = build("compiled", model, quantization="int8sq", calibration=[x])
    results = at_once(lambda _: served(x))
    assert all(torch.equal(result, results[0]) for result in results)
    assert 1e-4 < (results[0] - model(x)).norm() / model(x).norm() < 0.05


def test_eight_threads_load_one_file(tmp_path, cache):
    model, x = perceptron(200), torch.randn(64, 64)
    build("program", model, x).save(tmp_path / "model.vitrify")
    for result in at_once(lambda _: vitrify.load(tmp_path / "model.vitrify")(x)):
        torch.testing.assert_close(result, model(x))


@each_kind
def test_a_fault_reaches_only_the_thread_that_caused_it(kind):
    table, good = torch.randn(10, 64), torch.arange(4096) % 10
    served = build(kind, lambda table, index: table[index], table, good)
    served(table, good)

    def call(number):
        for _ in range(20):
            if number % 2:
                with pytest.raises(IndexError):
                    served(table, good + 1)
            else:
                assert torch.equal(served(table, good), table[good])

    at_once(call)


@each_kind
def test_python_runs_in_other_threads_while_kernels_do(kind):
    def watch(ticks, most_turns):
        """Reads until it has seen the memory change twice, or gives up."""

        def body(turn, last, changes):
            now = ticks.gather(0, turn % 2)
            return turn + 1, now, changes + (now != last)

        def goes_on(turn, _, changes):
            return ((changes < 3) & (turn < most_turns)).all()

        start = tuple(torch.zeros(1, dtype=torch.int64) for _ in range(3))
        return torch.while_loop(goes_on, body, start)[2]

    def tick(memory):
        while not done.wait(0.001):
            memory[:] = memory[0] + 1

    ticks, done = torch.zeros(2, dtype=torch.int64), threading.Event()
    served = build(kind, watch, ticks, torch.tensor(1))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(tick, ticks.numpy())
        try:
            assert served(ticks, torch.tensor(100_000_000)).item() == 3
        finally:
            done.set()
