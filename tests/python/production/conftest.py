import pytest
import torch
from serving import SEVERAL_THREADS


@pytest.fixture(autouse=True)
def several_threads():
    """Whatever the environment says, since threads are the point here."""
    before = torch.get_num_threads()
    torch.set_num_threads(SEVERAL_THREADS)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("VITRIFY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
