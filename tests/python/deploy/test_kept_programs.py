"""A saved program that was loaded before comes whole from the cache on disk."""

import gc
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

import vitrify


class Everything(nn.Module):
    """Prepared weights, a loop, a branch, an index, state, and a size that data decides."""

    def __init__(self, scale=2.0):
        super().__init__()
        self.table, self.recurrent = nn.Embedding(10, 8), nn.GRU(8, 8, batch_first=True)
        self.register_buffer("total", torch.zeros(()))
        self.scale = scale

    def forward(self, ids):
        x = self.recurrent(self.table(ids))[0]
        x = torch.cond(ids.sum() > 9, lambda y: y * self.scale, lambda y: y.sin(), (x,))
        self.total += x.sum()
        return x.unflatten(0, (-1, 2)), x[ids > 4], self.total * 1


def exported(model, **options):
    ids = torch.randint(10, (4, 3))
    return vitrify.export(model, (ids,), dynamic_shapes=[{0: 2 * Dim("n", max=8)}], **options)


def was_planned(program):
    return program._model.report.rewriting_seconds > 0


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VITRIFY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    model, path = Everything().eval(), tmp_path_factory.mktemp("kept") / "program"
    exported(model).save(path)
    gc.collect()
    return model, path


@torch.no_grad()
def assert_right(program, model):
    model.total.zero_()
    for ids in (torch.randint(5, 10, (6, 3)), torch.zeros(2, 3, dtype=torch.int64)):
        torch.testing.assert_close(program(ids), model(ids))
    with pytest.raises(IndexError):
        program(torch.full((2, 3), 10))


def test_a_second_load_plans_nothing_and_gives_the_same(saved, cache):
    model, path = saved
    first, second = vitrify.load(path), vitrify.load(path)
    assert was_planned(first) and not was_planned(second)
    assert_right(second, model)


def test_another_graph_setting_or_processor_is_planned_anew(saved, cache, monkeypatch):
    model, path = saved
    vitrify.load(path)
    other = Everything(scale=2.0000002).eval()
    assert was_planned(exported(other))
    assert not was_planned(exported(model)) and was_planned(exported(model, freeze=False))
    monkeypatch.setenv("VITRIFY_CORES", "37")
    assert was_planned(vitrify.load(path))


@pytest.mark.parametrize("harm", [Path.unlink, lambda entry: entry.write_bytes(b"damaged")])
def test_a_program_whose_kernels_are_gone_is_compiled_again(saved, cache, harm):
    model, path = saved
    vitrify.load(path)
    gc.collect()
    objects = [x for x in cache.rglob("*") if x.is_file() and b"\x7fELF" in x.read_bytes()]
    assert objects
    for entry in objects:
        harm(entry)
    program = vitrify.load(path)
    assert was_planned(program)
    assert_right(program, model)
