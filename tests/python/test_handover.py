"""What Inductor is told of a graph on a GPU, which it gets if Vitrify cannot use the card."""

import pytest
import torch
from checks import fallback_warnings
from torch._subclasses import FakeTensorMode

import vitrify
from vitrify import _core
from vitrify._torch import dynamo
from vitrify.frontend.dynamo.backend import backend
from vitrify.frontend.inplace.inplace import read_settings


@pytest.fixture
def handed(monkeypatch):
    """The settings with which Inductor was given each graph."""
    from torch._inductor import compile_fx

    seen = []

    def note(*_, config_patches, **__):
        seen.append(config_patches)
        return len

    monkeypatch.setattr(compile_fx, "compile_fx", note)
    monkeypatch.setattr(dynamo, "current_model", lambda: note)
    return seen


@pytest.fixture(autouse=True)
def old_card(monkeypatch):
    def refuse(ordinal):
        raise _core.DeviceError(f"cuda:{ordinal} is too old")

    monkeypatch.setattr(_core, "open_card", refuse)


def compile_for_gpu(**keywords):
    with FakeTensorMode():
        inputs = [torch.empty(3, device="cuda:0")]
    return backend(torch.fx.symbolic_trace(lambda x: x + 1), inputs, **keywords)


def test_a_graph_on_an_old_card_goes_to_inductor_with_one_notice(handed):
    with fallback_warnings() as messages:
        assert [compile_for_gpu() for _ in range(2)] == [len, len]
    assert handed == [{}, {}]
    (message,) = messages
    assert "Inductor, because cuda:0 is too old" in message
    with pytest.raises(vitrify.CompilationError, match="is too old"):
        compile_for_gpu(options={"require_full_compilation": True})


def test_inductor_may_be_asked_for(handed):
    with pytest.warns(vitrify.FallbackWarning, match="gpu='inductor' is set"):
        assert compile_for_gpu(options={"gpu": "inductor"}) is len


def test_amds_cards_go_to_inductor(handed, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.warns(vitrify.FallbackWarning, match="it runs on ROCm"):
        assert compile_for_gpu(options={"gpu": "vitrify"}) is len


@pytest.mark.filterwarnings("ignore::vitrify.FallbackWarning")
@pytest.mark.parametrize(
    ("keywords", "setting"),
    [
        ({"mode": "reduce-overhead"}, "triton.cudagraphs"),
        ({"options": read_settings({"mode": "reduce-overhead"}).options}, "triton.cudagraphs"),
        ({"options": read_settings({"mode": "max-autotune"}).options}, "max_autotune"),
        ({"options": {"max_autotune": True}}, "max_autotune"),
    ],
)
def test_inductor_gets_what_it_has(handed, keywords, setting):
    compile_for_gpu(**keywords)
    assert handed[0][setting] is True


@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "int8wo"},
        {"sparsify": True},
        {"offload_weights": True},
        {"truncate_double": True},
        {"torch_executed_ops": ["aten.add"]},
    ],
    ids=min,
)
def test_what_inductor_lacks_is_refused_by_name(handed, options):
    with pytest.raises(vitrify.OptionError, match=f"{min(options)} cannot apply.*Inductor"):
        compile_for_gpu(options=options)
    assert not handed


def test_what_the_cuda_target_lacks_is_refused_by_name():
    with pytest.raises(
        vitrify.OptionError, match=r"quantize_attention cannot apply.*only for CPUs"
    ):
        compile_for_gpu(options={"gpu": "vitrify", "quantize_attention": True})


def test_an_unknown_compiler_is_refused():
    with pytest.raises(vitrify.OptionError, match="the nearest is 'vitrify'"):
        read_settings({"gpu": "vitrfy"})
