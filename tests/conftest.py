import random
import uuid

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked as slow")
    parser.addoption("--slice", type=int, metavar="N", help="run only N cases of the slow sweeps")
    parser.addoption("--slice-seed", default="0", metavar="SEED", help="chooses other cases")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes minutes or gigabytes; runs only with --slow")
    config.addinivalue_line("markers", "sweep: has many short slow cases, which --slice draws from")


def pytest_collection_modifyitems(config, items):
    slow = [item for item in items if item.get_closest_marker("slow")]
    if (count := config.getoption("--slice")) is not None:
        # Each case draws for itself, so that a new one does not change the whole slice.
        seed = config.getoption("--slice-seed")
        cases = [item for item in slow if item.get_closest_marker("sweep")]
        cases.sort(key=lambda item: random.Random(seed + item.nodeid).random())
        left_out = set(items).difference(cases[:count])
    else:
        left_out = set() if config.getoption("--slow") else set(slow)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True, scope="session")
def private_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VITRIFY_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(autouse=True)
def compiles_of_its_own(monkeypatch):
    """Tests share machine code, but none finds a graph or a frame that another has compiled."""
    monkeypatch.setattr("vitrify.build.IDENTITY", uuid.uuid4().hex)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield
