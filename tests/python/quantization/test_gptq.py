"""Four-bit codes that a calibration chooses."""

import eager_schemes as eager
import pytest
import torch
from checks import compile_fully
from eager_schemes import SAME, decibels, schemes
from torch import nn

import vitrify

WIDTH = 160
"""More than a block, and no multiple of the largest group."""


@pytest.fixture
def draw():
    """Rows whose channels go together, as a real model's do."""
    mixing = torch.randn(WIDTH, WIDTH) * torch.logspace(0, -2, WIDTH)[:, None]
    return lambda rows: torch.randn(rows, WIDTH) @ mixing


@pytest.mark.parametrize("scheme", ["int4wo", "int4wo-32", "int4dq-64"])
def test_it_is_more_exact_on_rows_that_it_has_not_seen(scheme, draw):
    layer, x = nn.Linear(WIDTH, 48, bias=False), draw(100)
    nearest = decibels(compile_fully(layer, quantization=scheme)(x), layer(x))
    compiled = compile_fully(layer, quantization=scheme, calibration=draw(1800).split(100))
    assert decibels(compiled(x), layer(x)) > nearest + 4
    assert set(schemes().values()) == {f"{scheme}+gptq"}


def test_only_the_codes_change(draw):
    layer = nn.Linear(WIDTH, 48, bias=False)
    compiled = compile_fully(layer, quantization="int4wo-32", calibration=[draw(2000)])
    chosen = compiled(torch.eye(WIDTH)).T.unflatten(1, (-1, 32))
    least, most = layer.weight.unflatten(1, (-1, 32)).aminmax(dim=2, keepdim=True)
    codes = (chosen - least) / (most - least) * 15
    torch.testing.assert_close(codes, codes.round().clamp(0, 15), atol=1e-3, rtol=0)


def test_a_few_rows_do_no_harm(draw):
    layer, x = nn.Linear(WIDTH, 48, bias=False), draw(100)
    nearest = decibels(eager.linear("int4wo", x, layer.weight), layer(x))
    compiled = compile_fully(layer, quantization="int4wo", calibration=[draw(3)])
    assert decibels(compiled(x), layer(x)) > nearest - 0.3


class Fork(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.exact = (nn.Linear(WIDTH, 32, bias=False) for _ in range(3))

    def forward(self, x):
        return self.exact(x), self.left(x), self.right(x)


def test_layers_that_read_one_input_each_get_their_own_codes(draw):
    model, x = Fork(), draw(100)
    rules = {"*": "int4wo", "exact": "int8sq"}
    results = compile_fully(model, quantization=rules, calibration=draw(2000).split(100))(x)
    assert schemes() == {"exact": "int8sq", "left": "int4wo+gptq", "right": "int4wo+gptq"}
    for layer, result in zip((model.left, model.right), results[1:], strict=True):
        nearest = decibels(eager.linear("int4wo", x, layer.weight), layer(x))
        assert decibels(result, layer(x)) > nearest + 4


def test_changed_weights_get_their_nearest_codes(draw):
    layer, x = nn.Linear(WIDTH, 48, bias=False), draw(5)
    compiled = compile_fully(layer, quantization="int4wo", calibration=[draw(500)])
    compiled(x)
    layer.weight.normal_()
    with pytest.warns(vitrify.AccuracyWarning, match="changed since the calibration"):
        assert decibels(compiled(x), eager.linear("int4wo", x, layer.weight)) > SAME


@pytest.mark.parametrize("fill", [0, torch.nan])
def test_useless_samples_leave_the_nearest_codes(fill, draw):
    layer, x = nn.Linear(WIDTH, 48, bias=False), draw(5)
    compiled = compile_fully(layer, quantization="int4wo", calibration=[torch.full_like(x, fill)])
    with pytest.warns(vitrify.AccuracyWarning, match="no finite inputs but zeros"):
        assert decibels(compiled(x), eager.linear("int4wo", x, layer.weight)) > SAME


def test_a_saved_program_keeps_the_codes_at_no_cost_and_refuses_other_weights(draw, tmp_path):
    model, x = nn.Sequential(nn.Linear(WIDTH, 256, bias=False)), draw(64)
    options = {"quantization": "int4wo-32", "calibration": [draw(64) for _ in range(20)]}
    vitrify.export(model, (x,), **options).save(chosen := tmp_path / "chosen.vitrify")
    vitrify.export(model, (x,), quantization="int4wo-32").save(plain := tmp_path / "plain.vitrify")
    assert chosen.stat().st_size < 1.01 * plain.stat().st_size

    program = vitrify.load(chosen)
    expected = compile_fully(model, **options)(x)
    assert decibels(program(x), expected) > SAME
    with pytest.raises(ValueError, match=r"0\.weight"):
        program.refit({"0.weight": torch.randn(256, WIDTH)})
    assert decibels(program(x), expected) > SAME


def test_a_graph_that_only_the_samples_took_has_its_layers_names():
    class Wrapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(64, 32)

        def forward(*args):
            return args[0].head(args[1])

    vitrify.compile(Wrapped().eval(), quantization="int4wo-32", calibration=[torch.randn(99, 64)])
    (segment,) = vitrify.statistics().records[-1].segments
    assert [layer.name for layer in segment.layers] == ["head"]
