"""What a user is told of a GPU, and of one that cannot be used."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gpu_checks import on_gpu
from torch import nn

import vitrify
from vitrify.tools.cli import doctor

CALL = """
import warnings, torch, eager_on_host
eager_on_host.install()
with warnings.catch_warnings(record=True) as caught:
    double = torch.compile(lambda x: x * 2, backend="vitrify", options={"gpu": "vitrify"})
    for size in (2, 3):
        assert double(torch.ones(size).cuda()).sum().item() == 2 * size
print([str(each.message) for each in caught if each.category.__name__ == "FallbackWarning"])
"""


def printed_by(source, **variables):
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths} | variables
    command = [sys.executable, "-c", source]
    return subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


@pytest.mark.standin
def test_an_old_card_gets_one_message_and_eagers_answers():
    told = printed_by(CALL, STANDIN_CARD="t4")
    assert told.count("has compute capability 7.5, and Vitrify needs 8.0 or later") == 1


@pytest.mark.standin
def test_an_old_driver_is_named():
    source = "from vitrify.tools.cli import doctor; print(doctor._gpus())"
    told = printed_by(source, STANDIN_DRIVER="10020")
    assert "the NVIDIA driver is for CUDA 10.2, and Vitrify needs 12.0 or later" in told


def test_a_forked_child_is_told_why_it_cannot_go_on():
    source = """
import os
from vitrify import _core
_core.open_card(0)
if os.fork() == 0:
    try:
        _core.open_card(0)
    except _core.DeviceError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert "use the 'spawn' start method" in printed_by(source)


def test_doctor_lists_the_cards_and_tries_one(capsys):
    assert doctor.run(None) == 0
    report = capsys.readouterr().out
    assert f"cuda:0 ({torch.cuda.get_device_name(0)}, sm_" in report
    assert "eager's answer, on cuda:0 too" in report


def test_explain_shows_each_kernel_down_to_its_ptx():
    model = on_gpu(nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU()).half())
    x = on_gpu(torch.randn(1, 8, 6, 6).half())
    report = vitrify.explain(model, (x,), gpu="vitrify", gpu_kernels="vitrify")
    assert report.coverage == 1 and "cuda:0" in str(report)
    kernel = report.kernels[-1]
    assert (kernel.device, kernel.precision) == ("cuda:0", "float16")
    assert kernel.algorithm.startswith("implicit GEMM by ")
    assert kernel.operations == ["convolution", "relu"]
    assert "mma" in kernel.assembly()


@pytest.mark.caching
def test_profile_puts_each_kernel_on_the_cards_roofline(tmp_path):
    model = on_gpu(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Dropout()).half())
    x = on_gpu(torch.randn(32, 64).half())
    report = vitrify.profile(model, (x,), calls=2, gpu="vitrify", gpu_kernels="vitrify")
    assert report.roofline.processor == torch.cuda.get_device_name(0)
    assert report.error < 4e-3, "each call draws the same numbers"
    product = max(report.kernels, key=lambda timing: timing.flops)
    assert product.kernel.device == "cuda:0" and product.flops >= 2 * 32 * 64 * 64
    assert 0 < product.roofline_share < 1
    assert report.kernel_seconds + report.outside_seconds == pytest.approx(report.seconds)
    assert "on the tensor cores" in str(report)
    report.save_html(tmp_path / "page.html")
    assert "nearest cache" not in (tmp_path / "page.html").read_text()
