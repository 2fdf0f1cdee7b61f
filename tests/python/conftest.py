import ctypes
import gc

import pytest
from footprint import collect

PR_SET_THP_DISABLE = 41


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """Hides the libraries' millions of objects from the collector, which takes seconds on them."""
    collect()
    gc.freeze()


def pytest_unconfigure():
    """Or nanobind would report as leaked all that is hidden."""
    gc.unfreeze()


@pytest.fixture(autouse=True)
def untimed_guards(monkeypatch):
    """Dynamo flushes the processor's caches to time its guards: a tenth of a small compile."""
    monkeypatch.setattr("torch._dynamo.guards.profile_guard_manager", lambda *_: 0.0, raising=False)


@pytest.fixture(autouse=True)
def no_terminal(monkeypatch):
    """Reports wrap at this width, which pytest-xdist sets."""
    monkeypatch.delenv("COLUMNS", raising=False)


@pytest.fixture
def small_pages():
    """At any moment Linux may fill the holes of the heap, to make a huge page of what is left."""

    def set_disabled(is_disabled):
        ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (is_disabled, 0, 0, 0)))

    set_disabled(True)
    yield
    set_disabled(False)
