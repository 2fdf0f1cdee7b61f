"""A child process, forked or spawned, gets right answers from what its parent has used."""

import contextlib
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch
from serving import PATIENCE, build, each_kind, in_child, perceptron, run_python, save_perceptron
from torch import nn
from torch.utils.data import DataLoader

import vitrify


@contextlib.contextmanager
def repeating(work, most=1000):
    """Another thread calls `work` over and over.

    It must draw no random numbers and call no layer in eager. Both take locks of PyTorch's, which
    a child could inherit while they are held.
    """
    done = threading.Event()

    def repeat():
        for _ in range(most):
            if not done.is_set():
                work()

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        busy.result()


@each_kind
def test_a_child_and_a_grandchild_call_on_several_threads_and_so_does_pytorch(kind):
    model, x = perceptron(), torch.randn(512, 64)
    served = build(kind, model, x)

    def check():
        torch.testing.assert_close(served(x), model(x))

    check()
    in_child(lambda: (check(), in_child(check), check()))
    check()


@each_kind
def test_the_workers_of_a_data_loader_call_what_the_parent_has(kind):
    model, batches = perceptron(), list(torch.randn(4, 64, 64))
    served = build(kind, model, batches[0])
    served(batches[0])
    loader = DataLoader(
        batches,
        batch_size=None,
        collate_fn=served,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=PATIENCE,
    )
    torch.testing.assert_close(list(loader), list(map(model, batches)))


@each_kind
def test_a_fork_may_come_while_another_thread_calls_and_prepares_weights(kind):
    model, x = perceptron(1024), torch.randn(64, 64)
    served, expected = build(kind, model, x), model(x)

    def prepare_and_call():
        if kind == "compiled":
            vitrify.refresh(model)
        else:
            served.refit(model.state_dict())
        torch.testing.assert_close(served(x), expected)

    prepare_and_call()
    with repeating(prepare_and_call):
        for _ in range(8):
            in_child(prepare_and_call)


def test_a_fork_may_come_while_another_thread_updates_a_programs_state():
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("first", torch.zeros(1 << 20))
            self.register_buffer("second", torch.zeros(1 << 19))

        def forward(self, step):
            self.first += step
            self.second += step
            return torch.stack([*self.first.aminmax(), *self.second.aminmax()])

    def check():
        assert len(program(torch.ones(1)).unique()) == 1

    program = build("program", Counts(), torch.ones(1))
    with repeating(check):
        for _ in range(12):
            in_child(check)


@pytest.mark.parametrize("options", [{}, {"quantization": "int8wo"}], ids=["plain", "quantized"])
def test_a_fork_may_come_while_another_thread_compiles(options):
    x, models = torch.randn(8, 64), [perceptron(width) for width in range(16, 29)]
    cases = [(model, model(x)) for model in models]

    def compile_and_call():
        model, expected = cases.pop()
        actual = build("compiled", model, **options)(x)
        torch.testing.assert_close(actual, expected, atol=0.05 if options else 1e-5, rtol=1e-4)

    with repeating(compile_and_call, most=len(cases) - 1):
        for _ in range(3):
            in_child(compile_and_call)


def test_a_fork_may_come_while_another_thread_loads(tmp_path, monkeypatch):
    model, x = save_perceptron(tmp_path / "model.vitrify"), torch.randn(64, 64)
    expected = model(x)
    monkeypatch.setenv("VITRIFY_CACHE_MB", "0")

    def load_and_call():
        torch.testing.assert_close(vitrify.load(tmp_path / "model.vitrify")(x), expected)

    with repeating(load_and_call, most=50):
        for _ in range(5):
            in_child(load_and_call)


@pytest.mark.slow
def test_a_child_may_be_the_first_to_import_vitrify(tmp_path):
    """Nothing has then ended the parent's OpenMP team, for which the child must not wait."""
    source = """
        import os, signal, sys, torch

        torch.set_num_threads(2)
        torch.ones(1 << 20).exp()
        if os.fork() == 0:
            import vitrify

            signal.alarm(60)
            print(vitrify.load(sys.argv[1])(torch.ones(64, 64))[0, 0].item())
        else:
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    model = save_perceptron(tmp_path / "model.vitrify")
    expected = model(torch.ones(64, 64))[0, 0].item()
    assert float(run_python(source, tmp_path / "model.vitrify")) == pytest.approx(expected, 1e-4)


def call_and_count(served, x):
    return served(x).numpy(), vitrify.statistics().runs


@pytest.mark.slow
def test_models_and_programs_go_to_new_interpreters():
    model, x = perceptron(), torch.randn(64, 64)
    expected, program = model(x), build("program", model, x)
    vitrify.compile(model, require_full_compilation=True)(x)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for served in (model, program):
            actual, runs = pool.submit(call_and_count, served, x).result(PATIENCE)
            torch.testing.assert_close(torch.from_numpy(actual), expected)
            assert runs > 0
