"""Ctrl-C, and any other signal whose handler raises, ends long work and leaves all fit for use.

Each test runs in a child, where a signal cannot hit pytest and an alarm ends what would not.
"""

import os
import signal
import sys
import threading
import time

import pytest
import torch
from serving import build, each_kind, in_child
from torch.nn import functional

from vitrify import _core


def signal_when(condition, number):
    def watch():
        while not condition():
            time.sleep(0.005)
        os.kill(os.getpid(), number)

    threading.Thread(target=watch, daemon=True).start()


def signal_once_busy(number):
    start = time.process_time()
    signal_when(lambda: time.process_time() > start + 0.15, number)


def roll_until(x, limit):
    """`held` lies in working memory throughout the loop."""
    held = x.cumsum(1)
    start = torch.zeros((), dtype=torch.int64), x[0].clone()
    _, y = torch.while_loop(lambda i, _: i < limit, lambda i, y: (i + 1, y.roll(1)), start)
    return held * y.sum()


@each_kind
def test_ctrl_c_ends_a_compile_long_before_its_last_kernel(kind, cache):
    """The core looks for a signal ten times a second, so the kernels must take far longer."""

    def model(x):
        heads = (x[..., : 40 + i, : 17 + i] for i in range(40))
        return [functional.scaled_dot_product_attention(q, q, q, is_causal=True) for q in heads]

    x = torch.randn(1, 1, 80, 60)

    def check():
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {min(cores)})
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal_when(lambda: _core.cache_usage()[0] > 0, signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            build(kind, model, x)(x)
        finished, _ = _core.cache_usage()
        os.sched_setaffinity(0, cores)
        torch.testing.assert_close(build(kind, model, x)(x), model(x))
        assert finished < _core.cache_usage()[0] / 2

    in_child(check)


@each_kind
def test_a_signal_ends_an_endless_loop_with_what_its_handler_raises(kind):
    x, few, endless = torch.ones(64, 512), torch.tensor(3), torch.tensor(2**62)
    served = build(kind, roll_until, x, few)
    expected = served(x, few)

    def check():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        for number, raised in [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]:
            with pytest.raises(raised):
                signal_once_busy(number)
                served(x, endless)
            assert torch.equal(served(x, few), expected)

    assert torch.equal(expected, x.cumsum(1) * 512)
    in_child(check)


def test_a_handler_may_call_the_program_whose_loop_it_interrupts():
    x, turns = torch.ones(64, 512), torch.tensor(3)
    program = build("program", roll_until, x, turns)

    def check():
        seen = []

        def call_within(_, frame):
            if frame.f_globals["__name__"] == "vitrify.runtime.program":
                seen.append(program(2 * x, torch.tensor(3)))

        signal.signal(signal.SIGVTALRM, call_within)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02, 0.02)
        while len(seen) < 3:
            seen.clear()
            assert torch.equal(program(x, turns.mul_(2)), x.cumsum(1) * 512)
        assert all(torch.equal(each, x.cumsum(1) * 2048) for each in seen)

    in_child(check)
