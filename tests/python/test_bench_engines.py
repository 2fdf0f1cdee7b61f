"""The benchmark's real engines and its command line."""

import json
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from torch import nn

from benchmarks import lossy
from benchmarks.__main__ import main
from benchmarks.comparison import Schedule, run_comparison
from benchmarks.engines import Case, OnnxRuntime, OpenVino, Vitrify

SCHEDULE = Schedule(rounds=1, slice_seconds=0)


class SmallCase(Case):
    def build(self):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()).eval()
        return model, (torch.randn(self.batch, 3, 8, 8),)


def test_vitrify_compiles_a_symbolic_batch_fully(tmp_path):
    case = SmallCase("small", threads=2, batch=3, symbolic=True)
    result = run_comparison(case, [Vitrify], replace(SCHEDULE, warm_start=True), tmp_path)[
        "vitrify"
    ]
    assert (result.failure, result.not_fully_compiled, result.graphs) == (None, None, 1)
    assert result.correct
    cold, warm = result.compilation, result.warm_compilation
    assert cold.kernels_compiled == cold.kernels == warm.kernels > warm.kernels_compiled == 0
    assert 0 < cold.core_seconds < cold.seconds < result.first_call_seconds
    assert result.breakdown.steps > 0 and result.breakdown.prepared_bytes > 0


@pytest.mark.slow
def test_models_that_share_a_process_are_counted_apart(tmp_path):
    arguments = "--suite=architectures gpt2 three_operations --rounds=1 --turn=0"
    assert main([*arguments.split(), f"--output={tmp_path}"]) == 0
    workloads = json.loads((tmp_path / "results.json").read_text())["workloads"]
    second = workloads["three_operations"]["engines"]["vitrify"]
    assert (second["graphs"], second["compilation"]["kernels"]) == (1, 1)


@pytest.mark.slow
@pytest.mark.skipif(
    not all(map(find_spec, ["onnxruntime", "onnxscript", "openvino"])),
    reason="the peers are an optional extra, which `make bench` installs",
)
def test_the_onnx_peers_match_eager(tmp_path):
    case = SmallCase("small", threads=2, batch=3, symbolic=True)
    results = run_comparison(case, [OnnxRuntime, OpenVino], SCHEDULE, tmp_path)
    assert [(result.failure, result.correct) for result in results.values()] == [(None, True)] * 2


@pytest.mark.slow
def test_every_variant_runs_and_is_as_lossy_as_its_name(tmp_path):
    names = [name for name in lossy.ENGINES if name.startswith("vitrify")]
    arguments = f"--suite=token two_layers@2 --rounds=1 --turn=0 --engines={','.join(names)}"
    assert main([*arguments.split(), f"--output={tmp_path}"]) == 0
    (workload,) = json.loads((tmp_path / "results.json").read_text())["workloads"].values()
    found = {name.removeprefix("vitrify-"): each for name, each in workload["engines"].items()}
    errors = [found[name]["error"] for name in ("float16", "int8wo", "int4wo", "sparse")]
    assert errors == sorted(errors) and errors[0] > 0
    assert found["int8wo-offloaded"]["error"] == found["int8wo"]["error"]
    assert found["int8wo-offloaded"]["resident_weight_bytes"] < found["int8wo"]["weight_bytes"] / 3


def test_a_larger_batch_holds_different_inputs():
    _, (x,) = Case("branchy", threads=1, batch=2).build()
    assert x.shape == (64, 64, 64, 64)
    assert not torch.equal(x[:32], x[32:])


def test_the_command_writes_a_table_and_json(tmp_path, capsys):
    assert (
        main(["branchy", "--engines=eager", "--rounds=2", "--turn=0", f"--output={tmp_path}"]) == 0
    )
    assert (tmp_path / "results.md").read_text() in capsys.readouterr().out
    eager = json.loads((tmp_path / "results.json").read_text())["workloads"]["branchy"]["engines"]
    assert list(eager) == ["eager"]
    assert len(eager["eager"]["seconds"]) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("resnet5", "did you mean 'resnet50'?"),
        ("--engines eager,tvm", "'tvm' is unknown; choose from eager, inductor"),
        ("bert@0", "not a whole number above zero"),
        ("--batch 0", "not a whole number above zero"),
        ("--symbolic", "needs --batch 2 or more"),
        ("--engines vitrify-symbolic", "needs --batch 2 or more"),
        ("--suite thread", "did you mean 'threads'?"),
        ("--turn nan", "--turn must be at least 0"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments.split())
    assert message in capsys.readouterr().err
