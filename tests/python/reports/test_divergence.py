import inspect
import json
import runpy
import tempfile

import pytest
import torch
from checks import opaque
from subjects import Pipeline, classifier
from torch import nn

import vitrify
from vitrify.lowering import decompositions


@pytest.fixture(autouse=True)
def own_decompositions(monkeypatch):
    monkeypatch.setattr(decompositions, "_registered", {})


def assert_reproduces(found):
    """Without anything that the test registered."""
    decompositions._registered.clear()
    with pytest.raises(AssertionError, match="differs from eager's"):
        runpy.run_path(str(found.script))


def test_finds_nothing_in_a_sound_model():
    runs = vitrify.statistics().runs
    assert vitrify.find_divergence(*classifier()) is None
    assert vitrify.statistics().runs > runs


@pytest.mark.parametrize("dynamic", [False, True])
def test_names_a_wrong_decomposition(tmp_path, dynamic):
    @vitrify.register_decomposition(torch.ops.aten.silu)
    def wrong_silu(x):
        return x * (1.1 * x).sigmoid()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(
                nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 8)
            )

        def forward(self, x):
            x = x.flatten(0, 1) + torch.rand(8)
            return nn.functional.silu(self.layers(x)).softmax(-1)

    script = tmp_path / "new" / "case.py"
    found = vitrify.find_divergence(
        Model(), (torch.randn(3, 5, 8),), script=script, dynamic=dynamic
    )
    assert (found.operation, found.module, found.operations) == ("aten.silu.default", "layers.3", 1)
    assert found.decomposition.endswith("wrong_silu") and found.pass_name is None
    assert found.location.startswith(inspect.getfile(Model)) and found.script == script
    assert {file.name for file in script.parent.iterdir()} == {"case.py", "case.py.pt"}
    assert "aten.silu.default" in str(found) and json.loads(found.to_json())["error"] > 1e-3
    assert_reproduces(found)

    # The script passes once the mistake in it is mended.
    script.write_text(script.read_text().replace("1.1", "1.0"))
    runpy.run_path(str(script))


def test_names_a_custom_operation_behind_a_graph_break(tmp_path):
    vitrify.register_decomposition(opaque)(lambda x: x * 2 - 1)

    def function(x, state):
        x = x.exp()
        torch._dynamo.graph_break()
        state += opaque(x.max(0).values)
        return x

    arguments = torch.randn(3, 4), torch.zeros(4)
    found = vitrify.find_divergence(function, arguments, script=tmp_path / "case.py")
    assert found.operation == "vitrify_tests.opaque.default" and "opaque(x" in found.location
    assert not arguments[1].any()
    assert_reproduces(found)


def test_names_the_part_of_a_pipeline(tmp_path):
    vitrify.register_decomposition(torch.ops.aten.sigmoid)(lambda x: x.tanh())
    found = vitrify.find_divergence(Pipeline(), (torch.randn(2, 16),), script=tmp_path / "case.py")
    assert (found.operation, found.module) == ("aten.sigmoid.default", "coder")


def test_names_a_pass(tmp_path):
    """Winograd's algorithm rounds more coarsely."""
    model = nn.Sequential(nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1))
    x = torch.randn(1, 64, 32, 32)
    found = vitrify.find_divergence(model, (x,), tolerance=1.5e-6, script=tmp_path / "case.py")
    assert (found.operation, found.pass_name) == ("aten.convolution.default", "winograd")
    assert_reproduces(found)


def test_an_infinite_error_can_be_written_as_json():
    x = torch.full((4,), 1e300, dtype=torch.float64)
    found = vitrify.find_divergence(lambda x: x * 2, (x,), truncate_double=True)
    assert json.loads(found.to_json())["error"] == "inf"


def test_reproduces_a_difference_within_a_branch(tmp_path):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: (x + 1e-9) - x, lambda x: -x, (x,))

    x = torch.ones(4, dtype=torch.float64)
    found = vitrify.find_divergence(function, (x,), script=tmp_path / "a.py", truncate_double=True)
    assert found.operation == "higher_order.cond"
    assert_reproduces(found)


def test_names_the_first_layer_that_quantization_harms(tmp_path):
    model, x = nn.Sequential(nn.Tanh(), nn.Linear(128, 32), nn.Linear(32, 8)), torch.randn(4, 128)
    found = vitrify.find_divergence(model, (x,), script=tmp_path / "a.py", quantization="int4wo")
    assert (found.operation, found.module) == ("aten.addmm.default", "1")
    assert_reproduces(found)
    assert vitrify.find_divergence(model, (x,), tolerance=0.5, quantization="int4wo") is None


def test_says_when_no_graph_is_to_blame():
    def function(x):
        return x + 1 if torch.compiler.is_dynamo_compiling() else x + 2

    found = vitrify.find_divergence(function, (torch.zeros(4),))
    assert (found.operation, found.script, found.error) == (None, None, 0.5)
    assert vitrify.find_divergence(function, (torch.zeros(4),), tolerance=0.6) is None
    with pytest.raises(vitrify.OptionError, match="tolerance"):
        vitrify.find_divergence(function, (torch.zeros(4),), tolerance=-1)


def test_a_folder_is_no_place_for_the_script(tmp_path):
    with pytest.raises(vitrify.OptionError, match="is a folder"):
        vitrify.find_divergence(*classifier(), script=tmp_path)


def test_no_weight_is_written_anywhere_unasked(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    vitrify.register_decomposition(torch.ops.aten.tanh)(lambda x: x * 0.5)
    found = vitrify.find_divergence(lambda x: x.tanh(), (torch.randn(4),))
    assert (found.operation, found.script) == ("aten.tanh.default", None)
    assert "script=" in str(found) and not list(tmp_path.rglob("*.pt"))
