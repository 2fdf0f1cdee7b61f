"""These tests run on a card, or on the stand-in if that is preloaded: see scripts/test-gpu.sh."""

import sys
from pathlib import Path

import pytest
import standin_control
import torch
from tf32 import allow_tf32

from vitrify import _core

SHARED = Path(__file__).parents[1] / "python"
sys.path += [
    str(SHARED / part) for part in ("", "compiler", "operators", "pipelines", "quantization")
]


def pytest_configure(config):
    config.addinivalue_line("markers", "standin: looks into the stand-in, so is not for a card")
    config.addinivalue_line("markers", "caching: keeps PyTorch's caching allocator and the arena")
    if not torch.cuda.is_available():
        raise pytest.UsageError("there is no GPU; `make test` runs these tests on the stand-in")
    if standin_control.is_active():
        import eager_on_host

        eager_on_host.install()


def pytest_report_header():
    kind = "the stand-in for " if standin_control.is_active() else ""
    return f"GPU: {kind}{torch.cuda.get_device_name(0)}, PyTorch {torch.__version__}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("standin") and not standin_control.is_active():
        pytest.skip("it needs the stand-in")


@pytest.fixture(autouse=True)
def exact_bounds(request):
    """Each tensor and temporary is an allocation of its own, whose ends a checker knows."""
    is_exact = request.node.get_closest_marker("caching") is None
    torch.cuda.init()
    torch.cuda.memory.caching_allocator_enable(not is_exact)
    _core.isolate_buffers(is_exact)
    yield
    if standin_control.is_active():
        standin_control.clear_fault()


@pytest.fixture(autouse=True)
def exact_float32(monkeypatch):
    allow_tf32(convolution=False, matmul=False)
    # Dynamo flushes the processor's caches to time its guards, which is a tenth of a small graph.
    monkeypatch.setattr("torch._dynamo.guards.profile_guard_manager", lambda *_: 0.0, raising=False)


@pytest.fixture(autouse=True)
def short_sweeps(monkeypatch):
    """No test needs a true time."""
    monkeypatch.setattr("vitrify.execution.gpu.timing.SWEEP_BYTES", 64)


@pytest.fixture
def plan_for(monkeypatch):
    """Has code made as for a lesser card, which this one can run too."""

    def plan(
        capability=None, multiprocessors=None, shared_bytes=None, driver=None, tile=None, parts=None
    ):
        real = _core.open_card(0)
        if capability and capability > real.capability:
            pytest.skip(f"it needs sm_{capability}")
        if capability == 90 and real.capability != 90:
            pytest.skip("it needs Hopper")
        card = _core.CudaTarget(
            multiprocessors or real.multiprocessors,
            min(shared_bytes or real.shared_bytes, real.shared_bytes),
            capability=capability or real.capability,
            driver=min(driver or real.driver, real.driver),
        )
        card.pinned_tile, card.pinned_parts = tile, parts
        monkeypatch.setattr(_core, "open_card", lambda _: card)

    return plan
