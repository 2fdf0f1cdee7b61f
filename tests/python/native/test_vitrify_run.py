import json
import re
import resource
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch
from native_tools import call, vitrify_run
from safetensors.torch import load_file, save_file
from torch import nn

import vitrify


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4)
        self.head = nn.Linear(4, 3)

    def forward(self, ids, shift):
        hidden = self.table(ids) + shift
        return {"scores": self.head(hidden), "hidden": hidden}


class Recorder(nn.Module):
    """Writes to its input, and to a log that has room for two calls."""

    def __init__(self):
        super().__init__()
        self.register_buffer("log", torch.zeros(2, 3))
        self.register_buffer("position", torch.zeros(1, dtype=torch.int64))

    def forward(self, x):
        self.log.index_copy_(0, self.position, x[None])
        self.position.add_(1)
        x.mul_(2)
        return {"total": self.log.sum(0).bfloat16()}


def sample(batch):
    return {"ids": torch.arange(batch) % 10, "shift": torch.randn(batch, 4)}


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Scorer().eval().requires_grad_(False)


@pytest.fixture(scope="module")
def scorer(model, tmp_path_factory):
    batch = {0: torch.export.Dim("batch", min=1, max=1000)}
    path = tmp_path_factory.mktemp("programs") / "scorer.vitrify"
    vitrify.export(model, tuple(sample(4).values()), dynamic_shapes=(batch, batch)).save(path)
    return path


@pytest.fixture(scope="module")
def recorder(tmp_path_factory):
    path = tmp_path_factory.mktemp("programs") / "recorder.vitrify"
    vitrify.export(Recorder().eval(), (torch.ones(3),)).save(path)
    return path


@pytest.fixture
def inputs():
    tensors = sample(5)
    for name, tensor in tensors.items():
        np.save(f"{name}.npy", tensor.numpy())
    save_file(tensors | {"labels": torch.ones(5)}, "both.safetensors", {"format": "pt"})
    save_file({"ids": tensors["ids"]}, "ids.safetensors")
    save_file({"other": tensors["shift"]}, "other.safetensors")
    return tensors


def files():
    return sorted(Path().iterdir())


def disk_of(size):
    """Options for a process whose writes fail beyond that size of file, as on a full disk."""
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (size, size))
    return {"preexec_fn": limit, "restore_signals": False}  # Python ignores SIGXFSZ.


@pytest.mark.parametrize(
    "words",
    [
        "ids.npy shift.npy",
        "shift=shift.npy ids=ids.npy",
        "shift.npy ids=ids.npy",
        "both.safetensors",
        "shift.npy ids.safetensors",
        "shift=other.safetensors ids=both.safetensors --threads 3",
    ],
)
def test_inputs_by_position_or_name(model, scorer, inputs, words):
    assert vitrify_run("run", scorer, *words.split(), "-o", "out.safetensors") == ""
    torch.testing.assert_close(load_file("out.safetensors"), model(**inputs))


def test_outputs_by_position_or_name(model, scorer, inputs):
    outputs = ["-o", "a.npy", "-o", "scores=b.npy", "-o", "hidden=./c=d.safetensors"]
    expected = model(**inputs)
    assert "no output is left" in vitrify_run("run", scorer, *outputs, status=2)
    vitrify_run("run", scorer, *outputs[:4], "both.safetensors")
    torch.testing.assert_close(torch.from_numpy(np.load("a.npy")), expected["hidden"])
    torch.testing.assert_close(torch.from_numpy(np.load("b.npy")), expected["scores"])
    vitrify_run("run", scorer, *outputs[4:], "both.safetensors")
    torch.testing.assert_close(load_file("c=d.safetensors"), {"hidden": expected["hidden"]})


def test_an_output_may_replace_an_input(model, scorer, inputs):
    vitrify_run("run", scorer, "ids.npy", "shift.npy", "-o", "hidden=shift.npy")
    torch.testing.assert_close(torch.from_numpy(np.load("shift.npy")), model(**inputs)["hidden"])


def test_a_written_input_is_an_output_and_its_file_is_kept(recorder):
    np.save("x.npy", np.array([1, 2, 3], "float32"))
    printed = vitrify_run("run", recorder, "x.npy")
    assert printed == "total: bfloat16[3]  1 2 3\nx: float32[3]  2 4 6\n"
    vitrify_run("run", recorder, "x.npy", "-o", "out.safetensors")
    x = torch.from_numpy(np.load("x.npy"))
    assert x.tolist() == [1, 2, 3]
    torch.testing.assert_close(load_file("out.safetensors"), {"total": x.bfloat16(), "x": 2 * x})
    assert "NumPy lacks" in vitrify_run("run", recorder, "x.npy", "-o", "y.npy", status=2)


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ("ids.npy", 2, "no file gives input 'shift', which is float32[batch, 4]"),
        ("ids.npy shift.npy ids.npy", 2, "no input is left for ids.npy"),
        ("idz=ids.npy", 2, "no input 'idz': it has ids, shift"),
        ("both.safetensors ids=ids.npy", 2, "'ids' is given twice"),
        ("other.safetensors", 2, "holds other, but the program's inputs are: ids, shift"),
        ("both.safetensors -o score=y.npy", 2, "no output 'score': it has scores, hidden"),
        ("both.safetensors -o y.txt", 2, "must end in .npy or .safetensors"),
        ("both.safetensors -o y.npy -o ./y.npy", 2, "written twice"),
        ("both.safetensors --threads 0", 2, "--threads"),
        ("both.safetensors --fast", 2, "--fast"),
        ("both.safetensors -o y.npy -o nowhere/z.npy", 1, "nowhere/z.npy: No such file"),
        ("missing.npy", 1, "missing.npy: No such file"),
        ("shift.npy ids.npy -o y.npy", 4, "input 'ids' is float32[5, 4]"),
    ],
)
def test_a_mistake_is_named_before_any_work(scorer, inputs, words, status, cause):
    before = files()
    cache = {"VITRIFY_CACHE_DIR": "cache"}
    assert cause in vitrify_run("run", scorer, *words.split(), status=status, environment=cache)
    assert files() == before


@pytest.mark.parametrize("variable", ["VITRIFY_ISA", "VITRIFY_CACHE_MB"])
def test_a_bad_variable_is_not_taken_for_a_bad_input(scorer, variable):
    assert variable in vitrify_run("bench", scorer, status=2, environment={variable: "plenty"})


def test_a_bad_program_is_named(scorer, inputs):
    damaged = bytearray(scorer.read_bytes())
    damaged[-1] ^= 1
    Path("damaged.vitrify").write_bytes(damaged)
    for command in ["run", "bench", "inspect", "warm"]:
        for name, status in [("damaged.vitrify", 3), ("both.safetensors", 3), ("missing", 1)]:
            assert name in vitrify_run(command, name, status=status)


def test_a_failure_leaves_the_old_output(scorer):
    save_file(sample(500), "large.safetensors")
    save_file(sample(1) | {"ids": torch.tensor([10])}, "bad.safetensors")
    Path("y.npy").write_text("old")
    before = files()
    assert "index" in vitrify_run("run", scorer, "bad.safetensors", "-o", "y.npy", status=4)
    complaint = vitrify_run(
        "run", scorer, "large.safetensors", "-o", "y.npy", status=1, **disk_of(1000)
    )
    assert "y.npy: File too large" in complaint
    assert (files(), Path("y.npy").read_text()) == (before, "old")


def test_help_and_version():
    assert "Exit status" in vitrify_run("--help")
    assert "NAME=FILE" in vitrify_run("run", "--help")
    assert vitrify_run("--version") == f"vitrify-run {version('vitrify')}\n"
    assert "inspect" in vitrify_run(status=2)
    assert "rnu" in vitrify_run("rnu", status=2)


def test_inspect_describes_without_compiling(scorer, recorder):
    printed = vitrify_run("inspect", scorer, environment={"VITRIFY_CACHE_DIR": "cache"})
    assert files() == []
    assert printed.splitlines()[1:] == [
        "inputs",
        "  ids: int64[batch]",
        "  shift: float32[batch, 4]",
        "outputs",
        "  scores: float32[batch, 3]",
        "  hidden: float32[batch, 4]",
        "sizes",
        "  batch: 1 to 1000, tuned for 4",
        "stored",
        "  3 tensors of float32, in 220 bytes",
    ]
    printed = vitrify_run("inspect", scorer, "--tensors", "--graph")
    assert "head.weight: float32[3, 4]" in printed
    assert "matmul" in printed
    printed = vitrify_run("inspect", recorder)
    assert "x: float32[3], which each call overwrites" in printed
    assert re.search(r"state\n(  (log: float32\[2, 3\]|position: int64\[1\])\n){2}", printed)


def test_bench_makes_up_the_inputs_that_it_is_not_given(scorer, inputs):
    assert "shift: float32[4, 4]" in vitrify_run("bench", scorer, "--seconds", 0)
    printed = vitrify_run("bench", scorer, "ids.npy", "--shape", "shift=5x4", "--calls", 7)
    assert "shift: float32[5, 4]" in printed
    assert "in 7 calls" in printed
    for shape, status, cause in [
        ("shift=5x", 2, "8x3x224x224"),
        ("5x4", 2, "NAME=SHAPE"),
        ("ids=5", 2, "both a file and a shape"),
        ("shift=99999999999x4", 4, "1 to 1000"),
    ]:
        assert cause in vitrify_run("bench", scorer, "ids.npy", "--shape", shape, status=status)


def test_bench_starts_each_call_from_the_first_state(recorder):
    figures = json.loads(vitrify_run("bench", recorder, "--calls", 5, "--threads", 2, "--json"))
    assert (figures["calls"], figures["threads"]) == (5, 2)
    assert figures["min_seconds"] <= figures["median_seconds"] <= figures["p99_seconds"]


def test_a_warm_cache_serves_every_way_of_loading(scorer, recorder, tmp_path, monkeypatch):
    monkeypatch.setenv("VITRIFY_CACHE_DIR", str(tmp_path / "cache"))
    assert not re.search(r", 0 of them new", vitrify_run("warm", scorer, recorder))
    entries = sorted(tmp_path.rglob("*"))
    assert vitrify_run("warm", scorer, recorder).count(", 0 of them new") == 2
    figures = json.loads(vitrify_run("bench", scorer, "--calls", 1, "--threads", 3, "--json"))
    assert figures["kernels_compiled"] == 0 < figures["kernels"]
    # A process of its own, since this one may still hold the code.
    script = f"import vitrify; vitrify.load({str(scorer)!r})"
    call(sys.executable, "-c", script, cwd=Path(vitrify.__file__).parents[1])
    assert sorted(tmp_path.rglob("*")) == entries


def test_warm_fails_unless_the_cache_keeps_the_code(scorer):
    Path("file").touch()
    blocked, full = {"VITRIFY_CACHE_DIR": "file"}, {"VITRIFY_CACHE_DIR": "full"}
    assert "cannot be used" in vitrify_run("warm", scorer, status=1, environment=blocked)
    complaint = vitrify_run("warm", scorer, status=1, environment=full, **disk_of(0))
    assert "did not keep" in complaint
