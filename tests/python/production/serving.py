"""What the tests of production share. Most run on a compiled model and on a saved program alike."""

import faulthandler
import os
import signal
import subprocess
import sys
import textwrap
import traceback
from pathlib import Path

import pytest
import torch
from checks import compile_fully
from torch import nn

import vitrify
from vitrify import _core

each_kind = pytest.mark.parametrize("kind", ["compiled", "program"])

SEVERAL_THREADS = 2 if _core.threads_beside_pytorch(2) == 2 else 1 + os.cpu_count()
"""A number that is not lowered to one, even in a small container."""

PATIENCE = 120
"""The seconds after which a process counts as hung."""


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def build(kind, model, *examples, most_rows=None, **options):
    """All of the model, in generated code. With `most_rows`, the inputs' first size may vary."""
    if kind == "compiled":
        return compile_fully(model, **options)
    if most_rows:
        examples = [
            vitrify.Input(
                min_shape=(2, *x.shape[1:]),
                opt_shape=x.shape,
                max_shape=(most_rows, *x.shape[1:]),
                dtype=x.dtype,
            )
            for x in examples
        ]
    module = model if isinstance(model, nn.Module) else Function(model)
    return vitrify.export(module, tuple(examples), **options)


def frozen(*layers):
    return nn.Sequential(*layers).eval().requires_grad_(False)


def perceptron(width=256):
    """It has weights to prepare and temporaries, and on 64 rows enough work for several threads."""
    return frozen(nn.Linear(64, width), nn.GELU(), nn.LayerNorm(width), nn.Linear(width, 64))


def in_child(check):
    """Runs `check` in a forked child, which an alarm ends with a traceback if it hangs."""
    child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            faulthandler.register(signal.SIGALRM, sys.__stderr__, chain=True)
            signal.alarm(PATIENCE)
            check()
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def start_python(source, *arguments, **variables):
    """A new interpreter, without this one's settings for threads. None unsets a variable."""
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    environment |= {"PYTHONPATH": Path(vitrify.__file__).parents[1]} | variables
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)],
        env={name: str(value) for name, value in environment.items() if value is not None},
        stdout=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    try:
        output, _ = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    assert process.returncode == 0
    return output.strip()


def run_python(source, *arguments, **variables):
    return output_of(start_python(source, *arguments, **variables))


def save_perceptron(path):
    """Gives the model, whose program takes 64 rows."""
    model = perceptron()
    build("program", model, torch.randn(64, 64)).save(path)
    return model
