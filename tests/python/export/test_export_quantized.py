"""A quantized program gives the backend's answers, from a file as small as its scheme promises."""

import pytest
import torch
from checks import compile_fully, relative_error
from exports import Call, rows
from torch import nn

import vitrify
from vitrify import Input
from vitrify.execution import writes
from vitrify.schemes import SCHEMES

WIDTH = 512
WEIGHTS = 2 * WIDTH * WIDTH

pytestmark = pytest.mark.filterwarnings("ignore:sparsify=True drops", "ignore:Quantizing leaves")


def make():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)).eval()


def size_of(program, folder):
    """The bytes of its file, without the header, whose graph grows with the number of layers."""
    program.save(folder / "model.vitrify")
    content = (folder / "model.vitrify").read_bytes()
    header = int.from_bytes(content[:8], "little")
    assert header < WEIGHTS / 3
    return len(content) - header


def bits_promised(scheme, sparsify):
    """For each weight. A group has a scale and an offset, and a kept weight 2 bits of position."""
    if scheme and scheme.startswith("int4"):
        return 4 + 64 / int(scheme.partition("-")[2] or 128)
    bits = {None: 32, "fp6": 6}.get(scheme, 8)
    kept_as_floats = 16 * 32 / WIDTH if scheme == "int8sq" else 0
    return kept_as_floats + ((bits + 2) / 2 if sparsify else bits)


FAST = {"int8sq", "int4wo", "fp6"}
CASES = [
    *(pytest.param(s, False, marks=[pytest.mark.slow] * (s not in FAST)) for s in SCHEMES),
    ("int8dq", True),
    *(pytest.param(s, True, marks=pytest.mark.slow) for s in (None, "int8wo", "int8sq")),
]


@pytest.mark.parametrize(("scheme", "sparsify"), CASES)
@torch.no_grad()
def test_a_scheme_is_small_agrees_with_the_backend_and_refits(
    scheme, sparsify, tmp_path, monkeypatch
):
    model, x = make(), torch.randn(4, WIDTH)
    options = {"quantization": scheme, "sparsify": sparsify}
    if scheme and SCHEMES[scheme].is_static:
        options["calibration"] = [x]
    size = size_of(vitrify.export(model, (x,), **options), tmp_path)
    # The rest is the biases, and a few scales for each channel.
    assert 0 <= size - WEIGHTS * bits_promised(scheme, sparsify) / 8 < 2 * 6 * WIDTH * 4

    program, compiled = vitrify.load(tmp_path / "model.vitrify"), compile_fully(model, **options)
    assert relative_error(program(x), compiled(x)) < 1e-5 < relative_error(program(x), model(x))
    # A refit keeps the calibrated scales, so the backend must too if it is to be the reference.
    monkeypatch.setattr(writes.Witness, "agrees", lambda *_: True)
    model.load_state_dict(make().state_dict())
    program.refit(model.state_dict())
    assert relative_error(program(x), compiled(x)) < 1e-5


def test_patterns_choose_by_the_models_own_names(tmp_path):
    model = Call(lambda m, x: m.body(x), body=make())
    program = vitrify.export(
        model, (rows(1, 2, 4, WIDTH),), quantization={"*": "int8wo", "body.2": None}
    )
    assert size_of(program, tmp_path) == pytest.approx(WEIGHTS / 2 * (1 + 4), rel=0.03)


def test_autoquant_keeps_the_accuracy_that_is_asked(capfd):
    model, x = nn.Linear(128, 128), torch.randn(1, 128)
    program = vitrify.export(model, (x,), quantization="autoquant", min_sqnr=35, debug=True)
    assert "int8wo" in capfd.readouterr().err
    with torch.no_grad():
        assert (program(x) - model(x)).norm() < 10 ** (-35 / 20) * model(x).norm()


def test_calibration_leaves_state_alone_and_must_fit_the_range():
    def forward(model, x):
        model.calls += 1
        return model.layer(x)

    model = Call(forward, layer=nn.Linear(32, 32), calls=torch.tensor(0))
    spec = rows(1, 2, 8, 32)
    calibration = lambda model: [model(torch.randn(size, 32)) for size in (1, 8)]  # noqa: E731
    program = vitrify.export(model, (spec,), quantization="int8sq", calibration=calibration)
    assert model.calls == program.state()["calls"] == 0
    with pytest.raises(vitrify.OptionError, match=r"does not take .*\[9, 32\]"):
        vitrify.export(model, (spec,), quantization="int8sq", calibration=[torch.randn(9, 32)])


def test_layers_after_an_if_are_quantized_without_calibration(tmp_path):
    model = Call(lambda m, x: m.body(x if x.sum() > 0 else -x), body=make())
    with pytest.warns(vitrify.AccuracyWarning, match="past a Python `if`"):
        program = vitrify.export(
            model, (Input((1, WIDTH)),), quantization="int8sq", calibration=[torch.randn(1, WIDTH)]
        )
    assert size_of(program, tmp_path) < 1.15 * WEIGHTS


@pytest.mark.parametrize(
    "config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"]
)
@torch.no_grad()
def test_a_model_that_torchao_quantized_keeps_its_codes(config, tmp_path):
    from torchao import quantization

    model, x = make()[:2], torch.randn(3, WIDTH)
    quantization.quantize_(model, getattr(quantization, config)(set_inductor_config=False))
    program = vitrify.export(model, (x,))
    assert relative_error(program(x), model(x)) < 1e-5
    assert size_of(program, tmp_path) < 1.1 * WIDTH * WIDTH


class Words(nn.Module):
    def __init__(self, is_tied):
        super().__init__()
        self.words, self.places = nn.Embedding(5000, 64), nn.Embedding(8, 64)
        self.head = nn.Linear(64, 5000 if is_tied else 8, bias=False)
        if is_tied:
            self.head.weight = self.words.weight

    def forward(self, ids):
        places = self.places(ids % 8)
        return self.head(self.words(ids) + places), self.words(ids), places


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    ("scheme", "dtype"), [("int8sq", torch.float32), ("int4wo-32", torch.bfloat16)]
)
def test_a_vocabulary_is_kept_as_bytes_with_a_scale_for_each_row(is_tied, scheme, dtype, tmp_path):
    model, ids = Words(is_tied).to(dtype), torch.randint(5000, (300,))
    options = {"calibration": [ids]} if scheme == "int8sq" else {}
    program = vitrify.export(model, (ids,), quantization=scheme, **options)
    assert size_of(program, tmp_path) < 5000 * 64 * (1.15 + is_tied)
    program = vitrify.load(tmp_path / "model.vitrify")
    for _ in range(2):
        _, words, places = program(ids)
        rows = model.words(ids).float()
        scales = rows.abs().amax(1, keepdim=True) / 127.5
        expected = ((rows * (1 / scales)).round().clamp(-128, 127) * scales).to(dtype)
        torch.testing.assert_close(words, expected)
        assert torch.equal(places, model.places(ids % 8))
        nn.init.normal_(model.words.weight)
        program.refit(model.state_dict())


def test_a_pattern_exempts_a_table():
    model, ids = Words(is_tied=False), torch.randint(5000, (9,))
    program = vitrify.export(model, (ids,), quantization={"*": "int8dq", "words": None})
    assert torch.equal(program(ids)[1], model.words(ids))
