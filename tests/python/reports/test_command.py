import json
import os
import subprocess
import sys

import pytest
import subjects
import torch
from torch import nn

from vitrify import _core
from vitrify.tools.cli import main, models

CLASSIFIER = f"{subjects.__file__}:classifier"


def pipeline(batch):
    return subjects.Pipeline(), (torch.randn(batch, 16),), {"steps": 2}


def test_explain_takes_options_and_writes_json_and_kernels(tmp_path, capsys):
    options = ["--torch-executed-ops", "aten.relu", "--no-freeze", "--batch", "3"]
    assert main(["explain", CLASSIFIER, "--json", "-", "--kernels", str(tmp_path), *options]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [fallback["operation"] for fallback in report["fallbacks"]] == ["aten.relu.default"]
    assert report["memory"]["prepared"] == 0 and report["kernels"][-1]["shape"] == "6x5"
    assert len(list(tmp_path.glob("*.s"))) == len(report["kernels"])


def perceptron():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)), (torch.randn(4, 64),)


def test_calibrates_on_the_example(capsys):
    options = ["--quantization", "int8sq", "--calibration"]
    assert main(["explain", f"{__name__}:perceptron", "--json=-", *options]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [layer["scheme"] for layer in report["layers"]] == ["int8sq", "int8sq"]
    assert [part["name"] for part in report["parts"]] == ["Sequential"]
    assert 0 < report["memory"]["prepared"] < report["memory"]["weights"]


def test_profile_takes_a_pipeline_and_writes_its_files(tmp_path, capsys):
    files = [f"--{kind}={tmp_path / kind}" for kind in ("html", "trace", "json")]
    assert main(["profile", f"{__name__}:pipeline", "--calls", "1", *files]) == 0
    assert "denoiser.linear" in capsys.readouterr().out
    assert all("denoiser" in file.read_text() for file in tmp_path.iterdir())
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["missing.py:build"], 2, "no file missing.py"),
        (["json:build"], 2, "no function 'build'"),
        (["os:getcwd"], 2, "must return (model, args)"),
        ([os.path.dirname(__file__)], 2, "neither a folder that holds a model"),
        ([CLASSIFIER, "--disabled-passes", "fuze"], 2, "the nearest is 'fuse'"),
        (
            [CLASSIFIER, "--require-full-compilation", "--torch-executed-ops=aten.relu"],
            1,
            "aten.relu.default",
        ),
    ],
)
def test_a_failure_is_a_message(arguments, status, message, capsys):
    assert main(["explain", *arguments]) == status
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--kernels", "--json"])
def test_a_destination_that_cannot_be_written_is_refused_at_once(flag, capsys):
    with pytest.raises(SystemExit):
        main(["explain", CLASSIFIER, flag, f"{__file__}/below"])
    assert "cannot write" in capsys.readouterr().err


def test_doctor_describes_the_installation(capsys):
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    facts = torch.__version__.partition("+")[0], _core.host_isa(), os.environ["VITRIFY_CACHE_DIR"]
    assert all(fact in text for fact in (*facts, "LLVM", "eager's answer"))


def test_doctor_goes_on_after_a_failure(capsys, monkeypatch):
    monkeypatch.setenv("VITRIFY_ISA", "pentium")
    assert main(["doctor"]) == 1
    text = capsys.readouterr().out
    assert "FAILED" in text and "VITRIFY_ISA=pentium" in text


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "vitrify", "profile", "--help"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "--min-block-size" in done.stdout and " torch\n" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["timm/resnet18.a1_in1k", "distilbert/distilgpt2", "openai/whisper-tiny"]
)
def test_loads_from_the_hub_with_inputs_that_fit(name):
    example = models.load(name, batch=2)
    with torch.no_grad():
        result = example.model(*example.args, **example.kwargs)
    assert len(getattr(result, "logits", result)) == 2


@pytest.mark.slow
def test_explains_a_folder_that_holds_a_diffusers_pipeline(tmp_path, capsys):
    from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

    unet = UNet2DModel(
        sample_size=8,
        block_out_channels=(32,),
        layers_per_block=1,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
    )
    DDIMPipeline(unet, DDIMScheduler()).save_pretrained(tmp_path)
    assert main(["explain", str(tmp_path), "--json", "-"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [(part["name"], part["coverage"]) for part in report["parts"]] == [("unet", 1)]
