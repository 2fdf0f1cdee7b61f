import pytest
import torch
from checks import (
    OPAQUE,
    assert_runs_like_eager,
    compile_fully,
    compile_partly,
    last_record,
    left_to_torch,
    opaque,
)
from torch import nn
from torch.nn import functional

import vitrify
from vitrify import _core
from vitrify.lowering import decompositions

pytestmark = pytest.mark.filterwarnings("ignore::vitrify.FallbackWarning")


@pytest.fixture(autouse=True)
def forget_registrations(monkeypatch):
    monkeypatch.setattr(decompositions, "_registered", {})


def cut(x: torch.Tensor, y: torch.Tensor, *, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    return x[: x.size(0) // 2] * scale, y[y.size(0) // 2 :] - 1


halves = torch.library.custom_op("vitrify_tests::halves", cut, mutates_args=())
halves.register_fake(cut)


@pytest.mark.parametrize("dynamic", [False, True])
def test_pytorchs_decompositions_cover_the_long_tail(dynamic):
    def model(x, y):
        return functional.huber_loss(x, y, reduction="none") + functional.huber_loss(x, x)

    assert "aten.huber_loss.default" not in _core.supported_operations()
    compiled = compile_fully(model, dynamic)
    for rows in (4, 7):
        assert_runs_like_eager(compiled, model, torch.randn(rows, 5), torch.randn(rows, 5))


@pytest.mark.parametrize(
    "operation",
    [opaque, torch.ops.vitrify_tests.opaque, torch.ops.vitrify_tests.opaque.default],
    ids=["function", "packet", "overload"],
)
def test_a_registered_decomposition_compiles(operation):
    vitrify.register_decomposition(operation)(lambda x: (x + x).add_(1))

    def model(x):
        return opaque(opaque(x).t()) - 1

    assert_runs_like_eager(compile_fully(model), model, torch.randn(3, 4))


def test_decompositions_nest_and_follow_symbolic_sizes():
    vitrify.register_decomposition(opaque)(lambda x: x * 2 + 1)

    @vitrify.register_decomposition(halves)
    def _(x, y, *, scale):
        return x[: x.size(0) // 2] * scale, opaque(y[y.size(0) // 2 :] / 2) - 2

    def model(x, y):
        return halves(x, y, scale=3.0), halves(x, x, scale=0.5)[1]

    compiled, graphs = compile_fully(model, dynamic=True), vitrify.statistics().graphs
    for size in (6, 9, 20):
        assert_runs_like_eager(compiled, model, torch.randn(size), torch.randn(size + 2))
    assert vitrify.statistics().graphs == graphs + 1


@pytest.mark.parametrize(
    ("decomposition", "reason"),
    [
        (lambda x: NotImplemented, "does not cover these arguments"),
        (lambda x: x.sum(), "gives torch.float32[], not torch.float32[3]"),
        (lambda x: x.double(), "gives torch.float64[3]"),
        (lambda x: (x, x), "gives 2 results"),
        (lambda x: x.missing, "raised AttributeError"),
        (lambda x: x + torch.rand(3), "uses aten.rand.default"),
        (lambda x: opaque(x), "never ends"),
    ],
)
def test_a_decomposition_that_does_not_fit_leaves_the_operation_whole(decomposition, reason):
    def model(x):
        return opaque(x) + 1

    vitrify.register_decomposition(opaque)(decomposition)
    assert_runs_like_eager(compile_partly(model), model, torch.randn(3))
    assert left_to_torch() == [OPAQUE]
    assert reason in last_record().fallbacks[0].reason


@pytest.mark.parametrize(
    ("settings", "masks"),
    [
        ({}, []),
        ({"norm_first": True, "activation": "gelu"}, ["src_mask"]),
        ({"norm_first": True}, ["src_key_padding_mask"]),
        ({"activation": "gelu"}, ["src_mask", "src_key_padding_mask"]),
    ],
)
def test_the_fused_encoder_layer_compiles(settings, masks):
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, **settings).eval()

    def model(x, lengths):
        positions = torch.arange(x.size(1))
        given = {
            "src_mask": positions > positions[:, None],
            "src_key_padding_mask": positions >= lengths[:, None],
        }
        return layer(x, **{name: given[name] for name in masks})

    compiled = compile_fully(model)
    for length, lengths in ((5, [5, 3]), (9, [2, 0, 9])):
        x = torch.randn(len(lengths), length, 16)
        assert_runs_like_eager(compiled, model, x, torch.tensor(lengths))


@pytest.mark.skipif(torch.__version__ < "2.12", reason="PyTorch cannot inline a region")
def test_a_nested_compile_region_compiles():
    layer = nn.Linear(8, 8)
    block = torch.compiler.nested_compile_region(lambda x: layer(x).relu())

    def model(x):
        return block(block(x)) + 1

    assert_runs_like_eager(compile_fully(model), model, torch.randn(3, 8))


def test_only_operations_can_be_registered():
    with pytest.raises(TypeError, match=r"expected an entry of torch\.ops"):
        vitrify.register_decomposition(torch.add)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("mode", "rank", "operation"),
    [
        ("nearest", 2, "upsample_nearest2d"),
        ("nearest-exact", 1, "_upsample_nearest_exact1d"),
        ("bilinear", 2, "upsample_bilinear2d"),
        ("bicubic", 2, "upsample_bicubic2d"),
        ("trilinear", 3, "upsample_trilinear3d"),
    ],
)
def test_interpolation_stays_whole_through_capture(mode, rank, operation, dynamic):
    def model(x):
        y = functional.interpolate(x + 1, scale_factor=1.5, mode=mode)
        return functional.interpolate(y, size=[5] * rank, mode=mode)

    kernels = dict(getattr(torch.ops.aten, operation).vec.py_kernels)
    compiled = compile_partly(model, dynamic, torch_executed_ops=[f"aten.{operation}"])
    for size in (4, 7):
        assert_runs_like_eager(compiled, model, torch.randn(2, 3, *[size] * rank))
        assert left_to_torch() == [f"aten.{operation}.default"] * 2
    assert getattr(torch.ops.aten, operation).vec.py_kernels == kernels
