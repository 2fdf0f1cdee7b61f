import pytest
import torch
from checks import (
    assert_runs_like_eager,
    compile_fully,
    compile_partly,
    fallback_warnings,
    last_record,
    left_to_torch,
)
from torch import nn

from vitrify import OptionError, _core, options


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"freez": True}, "unknown option 'freez'; the nearest is 'freeze'"),
        ({"freeze": 1}, "freeze must be True or False, not 1"),
        ({"min_block_size": 0}, "at least 1, not 0"),
        ({"min_block_size": True}, "at least 1, not True"),
        ({"torch_executed_ops": "aten.add"}, "must be a list or a set"),
        ({"torch_executed_ops": ["aten.sigmod"]}, "the nearest is 'aten.sigmoid'"),
        ({"torch_executed_ops": ["aten.add.Tenor"]}, "the nearest is 'aten.add.Tensor'"),
        ({"torch_executed_ops": ["aten"]}, "unknown operation 'aten'"),
        ({"torch_executed_ops": [torch.add]}, "unknown operation"),
        ({"debug": 3}, "True, False or a folder"),
        ({"truncate_double": True, "truncate_long_and_double": False}, "contradicts"),
    ],
)
def test_bad_options_are_explained(given, message):
    with pytest.raises(OptionError, match=message):
        options.parse(given)


def test_a_misspelt_pass_names_the_nearest():
    name = _core.optional_passes()[0]
    with pytest.raises(OptionError, match=f"the nearest is '{name}'"):
        options.parse({"disabled_passes": [name + "x"]})


def test_a_bad_option_or_mode_fails_the_first_call():
    with pytest.raises(Exception, match="the nearest is 'require_full_compilation'"):
        compile_partly(torch.relu, require_ful_compilation=True)(torch.ones(2))
    with pytest.raises(Exception, match="the nearest is 'max-autotune'"):
        torch.compile(torch.relu, backend="vitrify", mode="max_autotune")(torch.ones(2))


def test_every_mode_of_torch_compile_is_accepted():
    from torch._inductor import list_mode_options

    for mode in list_mode_options():
        compiled = torch.compile(lambda x: x + 1, backend="vitrify", mode=mode)
        assert_runs_like_eager(compiled, lambda x: x + 1, torch.randn(3))


@pytest.mark.skipif(
    torch.__version__ < "2.16", reason="older releases may keep the name to themselves"
)
def test_name_labels_the_record():
    torch.compile(lambda x: x + 1, backend="vitrify", name="increment")(torch.ones(2))
    assert last_record().location == "increment"


@pytest.mark.parametrize(
    "listed",
    [
        torch.ops.aten.sigmoid,
        torch.ops.aten.sigmoid.default,
        "aten.sigmoid",
        "aten::sigmoid",
        "torch.ops.aten.sigmoid.default",
    ],
    ids=repr,
)
def test_torch_executed_ops(listed):
    def model(x):
        return (x + 1).sigmoid() * 2

    with fallback_warnings() as messages:
        compiled = compile_partly(model, torch_executed_ops={listed})
        assert_runs_like_eager(compiled, model, torch.randn(5))
    assert left_to_torch() == ["aten.sigmoid.default"]
    assert "torch_executed_ops" in messages[0]


@pytest.mark.parametrize("freeze", [True, False])
def test_freeze_decides_whether_weights_are_prepared(freeze):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8)).eval()
    assert_runs_like_eager(compile_fully(model, freeze=freeze), model, torch.randn(2, 4, 9, 9))
    assert (last_record().segments[0].report.prepared_weights > 0) == freeze


def test_every_pass_can_be_disabled():
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    x = torch.randn(2, 4, 9, 9)
    assert_runs_like_eager(compile_fully(model), model, x)
    assert_runs_like_eager(compile_fully(model, disabled_passes=_core.optional_passes()), model, x)
    assert not last_record().segments[0].reused


@pytest.mark.parametrize("name", ["truncate_double", "truncate_long_and_double"])
def test_truncation_rounds_doubles_and_keeps_integers(name):
    def model(x, n):
        return x + x.float().double(), n + 1

    x, n = torch.rand(9, dtype=torch.float64), torch.tensor([2**53 + 2])
    doubled, incremented = compile_fully(model, **{name: True})(x, n)
    assert doubled.dtype == torch.float64
    assert torch.equal(doubled, (x.float() * 2).double())
    assert not torch.equal(doubled, model(x, n)[0])
    assert incremented.item() == 2**53 + 3


def test_debug_logs_decisions(capsys):
    with fallback_warnings():
        options = {"debug": True, "torch_executed_ops": ["aten.cos"]}
        compile_partly(lambda x: x.cos() + 1, **options)(torch.ones(3))
    log = capsys.readouterr().err
    assert "aten.cos.default runs in PyTorch" in log
    assert "1 steps" in log


def test_a_debug_folder_gets_each_stage(tmp_path, monkeypatch):
    monkeypatch.setenv("VITRIFY_DEBUG", str(tmp_path))
    compile_fully(lambda x: x.exp() + 1)(torch.ones(3))
    captured, *stages, calls = (path.read_text() for path in sorted(tmp_path.glob("*/*")))
    assert "aten.exp" in captured
    assert any("exp(%" in stage for stage in stages)
    assert "def run" in calls


def test_max_autotune_times_alternatives_once(tmp_path, monkeypatch):
    monkeypatch.setenv("VITRIFY_CACHE_DIR", str(tmp_path / "cache"))
    model = torch.nn.Conv2d(32, 32, 3).eval().requires_grad_(False)
    x = torch.randn(1, 32, 40, 40)

    def timed(**settings):
        torch.compiler.reset()
        # A debug folder keeps the program of an earlier compilation from being reused.
        result = compile_fully(model, debug=tmp_path / "debug", **settings)(x)
        torch.testing.assert_close(result, model(x), rtol=0, atol=1e-4)
        return last_record().segments[0].report.alternatives_timed

    assert timed() == 0
    assert timed(max_autotune=True) > 0
    assert timed(max_autotune=True) == 0
    assert options.parse(mode="max-autotune").max_autotune
