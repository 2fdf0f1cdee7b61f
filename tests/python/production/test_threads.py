"""How many threads a call uses, and what they do between calls."""

import os
import threading
import time
from pathlib import Path

import pytest
import torch
from serving import (
    SEVERAL_THREADS,
    build,
    each_kind,
    in_child,
    perceptron,
    run_python,
    save_perceptron,
)

# A forked child starts with one thread, and keeps those that a call starts.
COUNT_THREADS = """
    import os, sys

    def count_threads(call):
        call()
        if os.fork() == 0:
            call()
            print(len(os.listdir("/proc/self/task")), flush=True)
            os._exit(0)
        os.wait()
"""


def other_threads():
    return set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}


@each_kind
@pytest.mark.parametrize("count", [1, 3 + os.cpu_count()], ids=["one", "many"])
def test_calls_follow_set_num_threads(kind, count):
    def check():
        served(x)
        assert 1 + len(other_threads()) == count

    x = torch.randn(64, 64)
    served = build(kind, perceptron(), x)
    torch.set_num_threads(count)
    served(x)
    in_child(check)


def test_without_pytorch_calls_follow_the_environment_or_else_affinity(tmp_path):
    source = f"""{COUNT_THREADS}
    import numpy, vitrify

    program, x = vitrify.load(sys.argv[1]), numpy.ones((64, 64), "float32")
    count_threads(lambda: program(x))
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    count_threads(lambda: program(x))
    assert "torch" not in sys.modules
    """

    def counts(setting):
        return list(map(int, run_python(source, path, OMP_NUM_THREADS=setting).split()))

    save_perceptron(path := tmp_path / "model.vitrify")
    assert counts("5,2") == [5, 5]
    unset = counts(None)
    # This process may itself be under a quota.
    assert 1 <= unset[0] <= len(os.sched_getaffinity(0)) and unset[1] == 1
    assert counts("none") == unset


CONFINE_PYTORCH = f"""{COUNT_THREADS}
    cores = os.sched_getaffinity(0)
    import torch, vitrify

    model, x = torch.nn.Linear(64, 256).requires_grad_(False), torch.ones(64, 64)
    torch.set_num_threads(len(cores))
    if sys.argv[2] == "confined":
        os.sched_setaffinity(0, [min(cores)])
    compiled = torch.compile(model, backend="vitrify", options={{"require_full_compilation": True}})
    for served in (compiled, vitrify.load(sys.argv[1])):
        count_threads(lambda: served(x))
"""


def test_a_thread_for_each_core_is_lowered_to_what_the_process_may_use(tmp_path):
    save_perceptron(path := tmp_path / "model.vitrify")
    assert run_python(CONFINE_PYTORCH, path, "confined").split() == ["1", "1"]


@pytest.mark.slow
def test_the_environment_prevails_and_binding_to_cores_loses_no_thread(tmp_path):
    save_perceptron(path := tmp_path / "model.vitrify")
    cores = len(os.sched_getaffinity(0))
    asked = run_python(CONFINE_PYTORCH, path, "confined", OMP_NUM_THREADS=cores)
    assert asked.split() == [str(cores)] * 2
    bound = run_python(CONFINE_PYTORCH, path, "free", OMP_PROC_BIND="true")
    assert bound == run_python(CONFINE_PYTORCH, path, "free")


def activity():
    """Each other thread's state, and how often it has had a core."""
    statuses = (Path(f"/proc/self/task/{thread}/status") for thread in sorted(other_threads()))
    lines = (line for status in statuses for line in status.read_text().splitlines())
    return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]


@each_kind
def test_an_idle_process_wakes_no_thread(kind):
    def check():
        served(x)
        if kind == "program":
            served.threads = SEVERAL_THREADS + 1  # Not PyTorch's number, so not its threads.
            served(x)
        # OpenMP's threads spin for a moment first. The alarm ends a wait for one that never stops.
        before = None
        while (now := activity()) != before or any("running" in line for line in now):
            before = now
            time.sleep(0.5)
        assert now

    x = torch.randn(64, 64)
    served = build(kind, perceptron(), x)
    served(x)
    in_child(check)
