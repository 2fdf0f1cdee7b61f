"""Programs of several entries, and their sessions."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.export import Dim

import vitrify

X = torch.linspace(-1, 1, 256).view(4, 64)


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 512)
        self.register_buffer("total", torch.zeros(512))

    def add(self, x):
        self.total += self.layer(x).sum(0)
        return self.total.sum()

    def compare(self, x):
        return self.layer(x) - self.total


@pytest.fixture
def tally(no_gradients):
    model, shapes = Tally(), [{0: Dim("rows", min=1)}]
    add, compare = (
        vitrify.export(f, (X,), dynamic_shapes=shapes) for f in (model.add, model.compare)
    )
    entries = {"add": add, "compare": compare, "compare_one": compare}
    return model, vitrify.combine(entries, sizes={"compare_one": {"rows": 1}}, files={"a": "é"})


def test_entries_share_weights_and_state_in_one_file(tally, tmp_path):
    model, program = tally
    program.save(tmp_path / "tally.vitrify")
    assert (tmp_path / "tally.vitrify").stat().st_size < 1.5 * model.layer.weight.nbytes
    loaded = vitrify.load(tmp_path / "tally.vitrify")
    assert (loaded.entries, loaded.files) == (program.entries, {"a": "é".encode()})
    torch.testing.assert_close(loaded(X), model.add(X), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(loaded.entry("compare")(X), model.compare(X))

    nn.init.normal_(model.layer.weight, std=0.1)
    loaded.refit({"layer.weight": model.layer.weight})
    torch.testing.assert_close(loaded.entry("compare_one")(X[:1]), model.compare(X[:1]))
    with pytest.raises(vitrify.InputError):
        loaded.entry("compare_one")(X)


def test_each_session_has_state_of_its_own(tally):
    _, program = tally
    first, second = program.session(), program.session()
    once = first(X)
    assert first(X) != once == second(X) == program(X)
    assert not torch.equal(first.entry("compare")(X), second.entry("compare")(X))


def test_a_copy_keeps_its_entry(tally):
    model, program = tally
    entry = program.entry("compare")
    for other in (copy.copy(entry), pickle.loads(pickle.dumps(entry))):
        torch.testing.assert_close(other(X), model.compare(X))


def test_two_models_may_have_weights_of_one_name(no_gradients):
    models = {"a": nn.Linear(64, 3), "b": nn.Linear(64, 3)}
    program = vitrify.combine({name: vitrify.export(x, (X,)) for name, x in models.items()})
    for name, model in models.items():
        torch.testing.assert_close(program.entry(name)(X), model(X))


def test_mistakes_are_named(tally):
    _, program = tally
    with pytest.raises(vitrify.InputError, match=r"subtract.*add, compare"):
        program.entry("subtract")
    with pytest.raises(vitrify.InputError, match="columns"):
        vitrify.combine({"add": program}, sizes={"add": {"columns": 1}})
    with pytest.raises(vitrify.InputError, match="entr"):
        vitrify.combine({})
    with pytest.raises(vitrify.InputError, match="generate"):
        program.generate("Hello")


@pytest.mark.parametrize(
    ("start", "kind"),
    [(b"GGUF\x03\0\0\0", "GGUF"), (b"\x08\x08\x12\x07pytorch", "ONNX"), (b"PK\x03\x04", "zip|ZIP")],
)
def test_a_foreign_file_is_named(start, kind, tmp_path):
    (tmp_path / "model").write_bytes(start + bytes(200))
    with pytest.raises(vitrify.BadFile, match=kind):
        vitrify.load(tmp_path / "model")


def test_a_condition_on_a_size_is_told_in_words():
    def pyramid(x):
        small = nn.functional.avg_pool1d(x, 32, ceil_mode=True)
        return nn.functional.avg_pool1d(x, 4, ceil_mode=True) + small.repeat_interleave(8, 1)

    shapes = [{1: Dim("width", min=32, max=4096)}]
    program = vitrify.export(pyramid, (torch.ones(1, 256),), dynamic_shapes=shapes)
    with pytest.raises(vitrify.InputError, match=r"such as 192 or 221"):
        program(torch.ones(1, 200))
