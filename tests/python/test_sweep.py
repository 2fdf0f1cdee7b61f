"""`vitrify bench`."""

import csv
import math
import signal
import sys
import types
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from vitrify.tools.cli import main
from vitrify.tools.sweep import memory, output, schedule, trial
from vitrify.tools.sweep.rows import Conditions, Measurement, Row, Setting, Subject, grid
from vitrify.tools.sweep.verdict import recommend
from vitrify.tools.sweep.worker import WorkerDied, WorkerError

MODELS = """
import os, signal, types, numpy, torch

def layers(batch):
    if batch == 2:
        raise MemoryError("no room\\nfor two")
    if batch == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU())
    return model, (torch.randn(batch, 256),)

def half():
    model, (x,) = layers(4)
    return model.bfloat16(), (x.bfloat16(),)

class Pipeline:
    calls = []

    def __call__(self, prompt, height=None, width=None, num_inference_steps=50):
        self.calls.append((prompt, height, width, num_inference_steps))
        images = numpy.ones((len(prompt), (height or 16) // 8 * 8, width or 24, 3))
        return types.SimpleNamespace(images=images)

def pipeline():
    Pipeline.calls.clear()
    return Pipeline(), (["a cat"],)
"""


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Gives the exit status, and the rows of the CSV."""
    (tmp_path / "swept.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(arguments):
        status = main(["bench", *arguments.split(), "--seconds=0"])
        file = tmp_path / "bench.csv"
        return status, list(csv.DictReader(file.read_text().splitlines())) if file.exists() else []

    return run


@pytest.fixture
def in_this_process(monkeypatch):
    """Spares each run the import of PyTorch."""

    class Inline:
        def __init__(self, log, environment, timeout):
            pass

        def create(self, factory, *args):
            self.held = factory(*args)

        def call(self, method, *args):
            return getattr(self.held, method)(*args)

        def close(self):
            del self.held

    monkeypatch.setattr(schedule, "Worker", Inline)


class Machine:
    """Stands for the workers. A call takes its scheme's time, by the load of that moment."""

    def __init__(self, monkeypatch, times, room=math.inf, load=lambda moment: 1):
        self.times, self.room, self.load = times, room, load
        self.alive, self.slices, self.most_alive = [], [], 0
        monkeypatch.setattr(schedule, "Worker", lambda *_: Pretender(self))

    def check(self, method, name):
        """A test may have it raise."""

    def sweep(self, rounds=3):
        settings = [Setting(1) if x == "eager" else Setting(1, True, True, x) for x in self.times]
        sweep = schedule.Sweep(Subject("model"), settings, schedule.Schedule(rounds, 0, 1))
        sweep.run(lambda step: None)
        assert not self.alive
        return sweep.rows


class Pretender:
    def __init__(self, machine):
        self.machine = machine

    def create(self, factory, subject, setting):
        self.setting, self.name = setting, setting.quantization or "eager"
        self.machine.alive.append(self.name)
        self.machine.most_alive = max(self.machine.most_alive, len(self.machine.alive))

    def call(self, method, *args):
        machine = self.machine
        machine.check(method, self.name)
        if method == "repeat":
            machine.slices.append(self.name)
            return machine.times[self.name] * machine.load(len(machine.slices)), 1
        return {
            "write_reference": Conditions("cpu"),
            "start": Row(self.setting, Measurement(1, 99, 1, 0.0)),
            "has_room": len(machine.alive) < machine.room,
        }[method]

    def close(self):
        self.machine.alive.remove(self.name)


def row(times, error, *setting):
    measured = Measurement(1, 99, 1, error)
    for number, time in enumerate(times):
        measured = measured.with_round(number, time / 1e3, 1)
    return Row(Setting(*setting), measured)


def test_runs_that_fail_are_rows_that_say_why(bench, capsys):
    status, (raised, killed, good) = bench("swept:layers --batch-size 2,3,1 --compile no")
    assert status == 0
    assert (raised["note"], raised["time"]) == ("MemoryError: no room", "")
    assert "killed" in killed["note"]
    assert " ".join(good) == (
        "ckpt_id batch_size fuse compile quantization sparsify memory time "
        "first_call_time error note least_time most_time device resolution steps prompt"
    )
    assert (good["ckpt_id"], good["batch_size"], good["error"]) == ("swept:layers", "1", "0.0")
    assert 0.05 < float(good["memory"]) < 5
    assert float(good["least_time"]) <= float(good["time"]) <= float(good["most_time"])
    output = capsys.readouterr().out
    assert "batch 2, eager: MemoryError: no room" in output
    assert output.splitlines()[-1].startswith("Recommended: the model as it is at batch size 1")


def test_a_run_that_hangs_is_ended(bench, capsys):
    status, (row,) = bench("swept:layers --compile no --timeout 0.01")
    assert (status, row["note"]) == (1, "no answer in 0.01 s")
    assert capsys.readouterr().out.endswith("every run failed.\n")


def test_each_setting_reaches_the_compiler_and_the_chart(bench, in_this_process, tmp_path):
    _, rows = bench("swept:layers --compile yes --quantization none,int8sq,int4wo --chart c.svg")
    assert [row["quantization"] for row in rows] == ["", "int8sq", "int4wo"]
    plain, int8, int4 = (float(row["error"]) for row in rows)
    assert plain < 1e-5 < int8 < int4 < 0.2
    ElementTree.parse(tmp_path / "c.svg")
    assert "batch 1, compiled, int4wo" in (tmp_path / "c.svg").read_text()


def test_the_error_of_a_16_bit_model_is_against_float32(bench, in_this_process):
    _, (row,) = bench("swept:half --compile no")
    assert 1e-4 < float(row["error"]) < 1e-2


def test_only_compiled_runs_have_further_settings():
    settings = grid([1, 8], [True, False], [True, False], [None, "int8wo"], [False, True])
    assert len(set(settings)) == 2 * (1 + 8)
    assert [s for s in settings if not s.compile] == [Setting(1), Setting(8)]
    options = Setting(1, True, False, "fp6", True).options({"disabled_passes": ["winograd"]})
    assert options == {
        "disabled_passes": ["winograd", "join_projections"],
        "quantization": "fp6",
        "sparsify": True,
    }


def test_the_recommendation_is_the_fastest_for_each_item_that_is_accurate():
    rows = [
        row([10, 10, 10], 0.0, 1),
        row([4, 4, 4], 0.01, 1, True, True, "int8dq"),
        row([30, 32, 40], 0.0, 4),
        row([8, 10, 6], 0.01, 4, True, True, "int8dq"),
        row([4, 4, 4], 0.2, 4, True, True, "int4wo"),
        row([1, 1, 1], None, 8, True, True, "fp6"),
        Row(Setting(16), note="no room"),
    ]
    assert recommend(rows, {}, min_sqnr=30) == (
        "Recommended: vitrify.compile(model, quantization='int8dq') at batch size 4: "
        "2 ms an item, 4.00x as fast as eager (3.00x to 6.67x)."
    )
    assert "int4wo" in recommend(rows, {}, min_sqnr=10)


def test_a_scheme_is_recommended_only_beyond_the_spread():
    def advice(eager, compiled, quantized):
        rows = [row(eager, 0.0, 1), row(compiled, 0.0, 1, True, True)]
        return recommend([*rows, row(quantized, 0.01, 1, True, True, "int8dq")], {}, 30)

    # By the medians, the scheme is 7.9 times as fast.
    assert advice([79, 11, 90], [60, 70, 10], [10, 9, 50]) == (
        "Ahead, but within the spread of the rounds: batch 1, compiled; "
        "batch 1, compiled, int8dq.\n"
        "Recommended: the model as it is at batch size 1: 79 ms an item."
    )
    assert "Recommended: vitrify.compile(model) " in advice([20, 21, 22], [10, 11, 12], [8, 9, 10])
    assert "quantization='int8dq'" in advice([20, 21, 22], [10, 11, 12], [8, 9, 9.9])


def test_of_schemes_that_the_times_cannot_tell_apart_the_more_accurate_is_recommended():
    rows = [
        row([20, 21, 22], 0.0, 1),
        row([8, 9, 11], 0.02, 1, True, True, "int8dq"),
        row([10, 11, 12], 0.01, 1, True, True, "int8wo"),
    ]
    assert "quantization='int8wo'" in recommend(rows, {}, 30)


def test_settings_are_interleaved_so_that_a_busy_spell_favours_none(monkeypatch):
    times = {"eager": 1, "int8wo": 1, "int8dq": 1}
    machine = Machine(monkeypatch, times, load=lambda moment: 7.9 if moment <= 5 else 1)
    rows = machine.sweep()
    assert machine.slices == [
        *("eager", "int8wo", "int8dq"),
        *("int8wo", "int8dq", "eager"),
        *("int8dq", "eager", "int8wo"),
    ]
    assert [row.measured.spread for row in rows] == [(1, 7.9)] * 3
    assert "Recommended: the model as it is" in recommend(rows, {}, 30)


def test_short_of_memory_the_best_so_far_meets_each_later_setting(monkeypatch):
    times = {"eager": 4, "int8wo": 2, "int8dq": 3}
    # The machine is busy until the last setting comes, which then seems the fastest.
    machine = Machine(monkeypatch, times, room=2, load=lambda moment: 5 if moment <= 6 else 1)
    advice = recommend(machine.sweep(), {}, 30)
    assert machine.most_alive == 2
    assert [set(machine.slices[i : i + 2]) for i in range(0, 12, 2)] == [
        *[{"eager", "int8wo"}] * 3,
        *[{"int8wo", "int8dq"}] * 3,
    ]
    assert advice.startswith("Recommended: vitrify.compile(model, quantization='int8wo')")
    assert "2.00x as fast as eager" in advice


def test_settings_that_could_not_be_interleaved_are_named(monkeypatch):
    machine = Machine(monkeypatch, {"eager": 4, "int8wo": 2}, room=1)
    caution, advice = recommend(machine.sweep(), {}, 30).splitlines()
    assert machine.slices == ["eager"] * 3 + ["int8wo"] * 3
    assert "timed at another time" in caution and caution.endswith(": batch 1, eager.")
    assert "int8wo" in advice


@pytest.mark.parametrize("step", ["start", "repeat"])
@pytest.mark.parametrize(
    "error", [WorkerDied(-signal.SIGKILL), WorkerError("OutOfMemoryError: CUDA out of memory.")]
)
def test_a_setting_that_the_others_left_no_memory_is_run_alone(monkeypatch, step, error):
    machine = Machine(monkeypatch, {"eager": 4, "int8wo": 2, "int8dq": 3, "fp6": 1})

    def check(method, name):
        if method == step and (name == "fp6" or (name == "int8wo" and len(machine.alive) > 1)):
            raise error

    machine.check = check
    *fitting, too_large = machine.sweep()
    assert [(row.measured.time, row.note) for row in fitting] == [(4, ""), (2, ""), (3, "")]
    assert too_large.measured is None and "memory" in too_large.note


def test_a_model_that_fails_only_in_float32_is_timed_with_a_note(monkeypatch):
    def check(method, name):
        if method == "write_reference":
            raise WorkerError("OutOfMemoryError")

    machine = Machine(monkeypatch, {"eager": 4})
    machine.check = check
    (row,) = machine.sweep()
    assert (row.measured.time, row.note) == (4, "no answer in float32: OutOfMemoryError")


def test_an_interrupted_sweep_keeps_its_rows_and_ends_its_workers(bench, monkeypatch, tmp_path):
    machine = Machine(monkeypatch, {"eager": 4, "int8wo": 2})

    def check(method, name):
        if len(machine.slices) == 4:
            raise KeyboardInterrupt

    machine.check = check
    with pytest.raises(KeyboardInterrupt):
        bench("swept:layers --quantization int8wo")
    rows = csv.DictReader((tmp_path / "bench.csv").read_text().splitlines())
    assert [float(row["time"]) for row in rows] == [4, 2] and not machine.alive


def test_the_table_shows_the_spread(bench, monkeypatch, capsys):
    Machine(monkeypatch, {"eager": 0.001}, load=lambda moment: moment)
    _, (row,) = bench("swept:layers --compile no --rounds 7")
    assert [float(row[x]) for x in ("least_time", "time", "most_time")] == [0.001, 0.004, 0.007]
    assert "1.00 to 7.00" in capsys.readouterr().out


def test_a_round_is_the_median_of_the_calls_that_fill_its_time(bench, monkeypatch, tmp_path):
    run = trial.Trial(Subject("swept:layers"), Setting(1))
    run.start(tmp_path / "no reference")
    clock = iter([0, 9, 9, 10, 10, 12])
    monkeypatch.setattr(trial, "time", types.SimpleNamespace(perf_counter=lambda: next(clock)))
    assert run.repeat(11)[0] == 2


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8192),
        ({"memory.max": "max", "memory.stat": "anon 1"}, 8192),
        ({"memory.max": "5000", "memory.stat": "anon_thp 7\nanon 1000\nfile 3000"}, 4000),
        ({"memory/memory.limit_in_bytes": "3000", "memory/memory.stat": "total_rss 500"}, 2500),
    ],
)
def test_a_container_has_only_the_memory_that_its_limit_leaves(tmp_path, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/meminfo": "MemFree: 1 kB\nMemAvailable:  8 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.available(tmp_path) == expected


@pytest.mark.parametrize(
    ("flags", "call", "resolution"),
    [
        ("", (["a cat"], None, None, 50), "24x16"),
        ("--resolution 32", (["a cat"], 32, 32, 50), "32x32"),
        (
            "--resolution 48x36 --steps 2 --prompt dog --batch-size 2",
            (["dog"] * 2, 36, 48, 2),
            "48x32",
        ),
    ],
)
def test_a_pipeline_takes_and_prints_what_it_draws(
    bench, in_this_process, capsys, flags, call, resolution
):
    _, (row,) = bench(f"swept:pipeline --compile no {flags}")
    calls = sys.modules["swept"].Pipeline.calls
    assert calls and all(each == call for each in calls)
    (prompt, *_), _, _, steps = call
    assert (row["resolution"], row["steps"], row["prompt"]) == (resolution, str(steps), prompt)
    assert capsys.readouterr().out.startswith(
        f"swept:pipeline on cpu: {resolution} pixels, {steps} steps, the prompt {prompt!r}\n"
    )


def test_a_model_that_is_no_pipeline_refuses_its_flags(bench, in_this_process, capsys):
    assert bench("swept:layers --steps 3") == (2, [])
    assert "--steps is for a pipeline" in capsys.readouterr().err


def test_without_a_gpu_it_says_so(bench, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert bench("swept:layers --device cuda") == (2, [])
    assert "--device cuda needs an NVIDIA GPU, and PyTorch finds none" in capsys.readouterr().err


def test_the_error_covers_every_float_of_an_output():
    def output(last):
        return {
            "ids": torch.tensor([99]),
            "parts": [torch.tensor([3, -math.inf]), np.array([last])],
        }

    expected = trial._flatten(output(4.0))
    assert trial._error(trial._flatten(output(5.0)), expected) == pytest.approx(0.2)
    assert trial._error(trial._flatten(output(math.nan)), expected) == math.inf


def test_a_missing_model_ends_it_before_any_row(bench, in_this_process, capsys):
    assert bench("swept:missing") == (2, [])
    assert "has no function 'missing'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--csv nowhere/a.csv", "cannot write nowhere/a.csv"),
        ("--csv .", "it is a folder"),
        ("--chart a.bmp2", "must end in one of"),
        ("--device tpu", "none of cpu, cuda and cuda:N"),
        ("--resolution 0x8", "no size such as"),
        ("--rounds 2", "at least 3 rounds"),
    ],
)
def test_a_bad_flag_is_refused_at_once(bench, capsys, flag, message):
    with pytest.raises(SystemExit):
        bench(f"swept:layers {flag}")
    assert message in capsys.readouterr().err


def test_an_unknown_scheme_is_refused_with_the_nearest(bench, capsys):
    with pytest.raises(SystemExit):
        bench("swept:layers --quantization none,int8w")
    assert "'int8wo'" in capsys.readouterr().err


def test_an_earlier_table_stays_unless_it_is_named(bench, in_this_process, tmp_path):
    (tmp_path / "bench.csv").write_text("mine")
    assert bench("swept:half --compile no")[0] == 0
    assert (tmp_path / "bench.csv").read_text() == "mine"
    assert "swept:half" in (tmp_path / "bench-2.csv").read_text()
    assert bench("swept:half --compile no --csv bench.csv")[1][0]["ckpt_id"] == "swept:half"


def test_no_cell_is_a_formula(tmp_path):
    output.write_csv(
        "=1+1", Conditions("cpu"), [Row(Setting(1), None, "@note")], tmp_path / "a.csv"
    )
    (row,) = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert (row["ckpt_id"], row["note"]) == ("'=1+1", "'@note")
