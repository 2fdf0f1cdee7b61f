"""`vitrify bench --device cuda`."""

import csv
import types

import pytest
import torch
from torch import nn

import vitrify
from vitrify.tools.cli import UsageError, main
from vitrify.tools.cli.models import Example
from vitrify.tools.sweep import devices, trial
from vitrify.tools.sweep.rows import Setting, Subject

pytestmark = pytest.mark.caching

MODELS = """
import standin_control, torch

if standin_control.is_active():
    import eager_on_host

    eager_on_host.install()

def layers():
    model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.ReLU())
    return model, (torch.randn(2, 64),)

def halves():
    return torch.nn.Linear(256, 1024).half(), (torch.randn(2, 256).half(),)
"""
WEIGHT_BYTES = 4 * 64 * 512


@pytest.fixture
def subject(tmp_path, monkeypatch):
    (tmp_path / "swept_on_gpu.py").write_text(MODELS)
    monkeypatch.syspath_prepend(tmp_path)
    return Subject("swept_on_gpu:layers", "cuda", options={"gpu": "vitrify"})


def test_a_sweep_times_and_weighs_on_the_card(subject, tmp_path, capsys):
    flags = f"--device cuda:0 --quantization none --rounds 3 --seconds 0 --csv {tmp_path}/a.csv"
    assert main(["bench", subject.model, *flags.split()]) == 0
    eager, compiled = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    device = f"cuda:0 ({torch.cuda.get_device_name(0)})"
    for row in (eager, compiled):
        # A graph that had gone to Inductor would have a note.
        assert (row["device"], row["note"]) == (device, "")
        assert float(row["error"]) < 1e-5
        # The process holds far more than this, and cuBLAS takes some of it.
        assert WEIGHT_BYTES < float(row["memory"]) * 1e9 < 2e8
    assert capsys.readouterr().out.startswith(f"{subject.model} on {device}\n")


def test_the_clock_is_read_only_when_the_card_is_idle(subject, tmp_path, monkeypatch):
    run, events = trial.Trial(subject, Setting(4, True, True)), []
    run.start(tmp_path / "no reference")
    assert vitrify.statistics().records[-1].segments[0].device == "cuda:0"

    def read_clock():
        events.append(("clock", vitrify.statistics().runs - before))
        return len(events)

    def synchronize():
        events.append(("wait", vitrify.statistics().runs - before))

    before = vitrify.statistics().runs
    monkeypatch.setattr(trial, "time", types.SimpleNamespace(perf_counter=read_clock))
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    run.repeat(0)
    assert events == [("wait", 0), ("clock", 0), ("wait", 1), ("clock", 1)]


def test_memory_is_the_peak_of_the_timed_calls_alone(subject, tmp_path):
    run = trial.Trial(subject, Setting(1))
    run.start(tmp_path / "no reference")
    _, gigabytes = run.repeat(0)
    assert gigabytes * 1e9 >= torch.cuda.memory_allocated() + 4 * 2 * 512
    torch.empty(2**24, device="cuda")
    assert run.repeat(0)[1] <= gigabytes


def test_the_modules_of_any_object_and_nested_inputs_move():
    holder = types.SimpleNamespace(first=nn.Linear(2, 2), rest=[nn.Linear(2, 2)])
    moved = devices.find("cuda").place(Example(holder, (), {"extra": {"x": torch.ones(2)}}))
    assert holder.first.weight.is_cuda and holder.rest[0].weight.is_cuda
    assert moved.kwargs["extra"]["x"].is_cuda


def test_a_card_that_is_not_there_is_refused():
    with pytest.raises(UsageError, match="there is no cuda:99"):
        devices.find("cuda:99")


def test_a_sweep_takes_the_schemes_and_offloading(subject, tmp_path):
    flags = "--device cuda --quantization int8wo --offload-weights --gpu-kernels vitrify"
    flags += f" --rounds 3 --seconds 0 --csv {tmp_path}/a.csv"
    assert main(["bench", "swept_on_gpu:halves", *flags.split()]) == 0
    eager, *_, quantized = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert quantized["note"] == "" and 1e-5 < float(quantized["error"]) < 2e-2
    assert float(quantized["memory"]) < 0.7 * float(eager["memory"])
