"""`vitrify bench`."""

import csv
import math
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from vitrify.tools.cli import main
from vitrify.tools.sweep import output, processes, trial
from vitrify.tools.sweep.rows import Measurement, Row, Setting, grid, recommend

MODELS = """
import os, signal, time, torch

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
    requests = []

    def run(request, timeout):
        requests.append(request)
        return trial.measure(request)

    monkeypatch.setattr(processes, "run", run)
    return requests


def test_runs_that_fail_are_rows_that_say_why(bench, capsys):
    status, (raised, killed, good) = bench("swept:layers --batch-size 2,3,1 --compile no")
    assert status == 0
    assert (raised["note"], raised["time"]) == ("MemoryError: no room", "")
    assert "killed" in killed["note"]
    assert " ".join(good) == (
        "ckpt_id batch_size fuse compile quantization sparsify memory time "
        "first_call_time error note"
    )
    assert (good["ckpt_id"], good["batch_size"], good["error"]) == ("swept:layers", "1", "0.0")
    assert 0.05 < float(good["memory"]) < 5
    output = capsys.readouterr().out
    assert "MemoryError" in output
    assert output.splitlines()[-1].startswith("Recommended: the model as it is at batch size 1")


def test_a_run_that_hangs_is_ended(bench, capsys):
    status, (row,) = bench("swept:layers --compile no --timeout 0.01")
    assert (status, row["note"]) == (1, "no result in 0.01 s")
    assert capsys.readouterr().out.endswith("every run failed.\n")


def test_each_setting_reaches_the_compiler_and_the_chart(bench, in_this_process, tmp_path):
    _, rows = bench("swept:layers --compile yes --quantization none,int8sq,int4wo --chart c.svg")
    assert [request.setting.compile for request in in_this_process] == [False, True, True, True]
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
    def row(time, error, *setting):
        return Row(Setting(*setting), Measurement(1, time, 1, error))

    rows = [
        row(0.010, 0.0, 1),
        row(0.004, 0.01, 1, True, True, "int8dq"),
        row(0.032, 0.0, 4),
        row(0.008, 0.01, 4, True, True, "int8dq"),
        row(0.004, 0.2, 4, True, True, "int4wo"),
        row(0.001, None, 8, True, True, "fp6"),
        Row(Setting(16), note="no room"),
    ]
    assert recommend(rows, {}, min_sqnr=30) == (
        "Recommended: vitrify.compile(model, quantization='int8dq') at batch size 4: "
        "2 ms an item, 4.00x as fast as eager."
    )
    assert "int4wo" in recommend(rows, {}, min_sqnr=10)


def test_the_error_covers_every_float_of_an_output():
    def output(last):
        return {
            "ids": torch.tensor([99]),
            "parts": [torch.tensor([3, -math.inf]), np.array([last])],
        }

    expected = trial._flatten(output(4.0))
    assert trial._error(trial._flatten(output(5.0)), expected) == pytest.approx(0.2)
    assert trial._error(trial._flatten(output(math.nan)), expected) == math.inf


def test_a_missing_model_ends_it_before_any_row(bench, capsys):
    assert bench("swept:missing") == (2, [])
    assert "has no function 'missing'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--csv nowhere/a.csv", "cannot write nowhere/a.csv"),
        ("--csv .", "it is a folder"),
        ("--chart a.bmp2", "must end in one of"),
    ],
)
def test_a_bad_destination_is_refused_at_once(bench, capsys, flag, message):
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
    output.write_csv("=1+1", [Row(Setting(1), None, "@note")], tmp_path / "a.csv")
    (row,) = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert (row["ckpt_id"], row["note"]) == ("'=1+1", "'@note")
