import gc
import inspect
import json
import weakref

import pytest
import torch
from checks import OPAQUE, opaque
from footprint import collect, prepared_bytes
from subjects import HOSTILE, Block, Named, Pipeline, classifier
from torch import nn

import vitrify


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    (number,) = (first + i for i, line in enumerate(lines) if text in line)
    return f"{inspect.getfile(inspect.unwrap(function))}:{number}:"


def test_says_what_each_kernel_fused_and_whose_it_is():
    collect()  # A program that an earlier test had left would be reused, and take no time.
    model, args = classifier()
    report = vitrify.explain(model, args)
    assert (report.coverage, report.operations) == (1, 5)
    assert not (report.fallbacks or report.graph_breaks or report.recompiles or report.not_compiled)
    (stem,) = (kernel for kernel in report.kernels if "relu" in kernel.operations)
    assert stem.operations == ["convolution", "batch_norm", "relu"]
    assert (stem.module, stem.algorithm, stem.precision) == ("stem.0", "tiled product", "float32")
    assert stem.location.startswith(line_of(type(model).forward, "self.stem"))
    assert stem.ir().startswith("tile") and "define" in stem.llvm_ir() and "ret" in stem.assembly()
    assert (report.kernels[-1].module, report.kernels[-1].operations) == ("head", ["addmm"])

    assert report.memory.weights == sum(x.nbytes for x in model.state_dict().values())
    assert report.memory.prepared >= model.stem[0].weight.nbytes
    assert report.memory.arena >= 2 * 8 * 8 * 8 * 4
    assert all(seconds > 0 for seconds in report.compile_seconds.values())
    data = json.loads(report.to_json())
    assert data["coverage"] == 1 and data["kernels"][-1]["module"] == "head"
    assert "convolution + batch_norm + relu" in str(report)
    assert "convolution + batch_norm + relu" in report._repr_html_()


def test_follows_work_that_passes_join_or_absorb():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.projections = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

        def forward(self, x):
            q, k, v = (layer(x) for layer in self.projections)
            return (q @ k.mT / 4).softmax(-1) @ v

    kernels = vitrify.explain(Attention(), (torch.randn(2, 32, 16),)).kernels
    assert [(kernel.module, kernel.operations) for kernel in kernels if kernel.operations] == [
        ("projections", ["addmm"] * 3),
        ("", ["bmm", "div", "softmax", "bmm"]),
    ]


def test_names_fallbacks_and_graph_breaks_with_their_lines():
    def function(x):
        x = opaque(x.sin())
        if x.sum() > 0:
            x = x.cos()
        return x

    report = vitrify.explain(function, (torch.ones(4),))
    assert report.coverage == pytest.approx(4 / 5)
    ((fallback,), (broken,)) = report.fallbacks, report.graph_breaks
    assert fallback.operation == OPAQUE and "no lowering" in fallback.reason
    assert fallback.location.startswith(line_of(function, "opaque(x"))
    assert "register_decomposition" in fallback.advice
    assert "Data-dependent" in broken.reason and "torch.cond" in broken.advice
    assert broken.location.startswith(line_of(function, "if x.sum()"))
    assert all(text in str(report) for text in (OPAQUE, broken.location, broken.advice))


def test_says_the_same_of_code_that_dynamo_has_met_before():
    def function(x):
        for _ in range(2):
            x = x + 1 if x.sum() > 0 else x - 1
        return x

    x = torch.ones(4)
    torch.compile(function, backend="vitrify")(x)
    for _ in range(2):
        report = vitrify.explain(function, (x,))
        (broken,) = report.graph_breaks
        assert "function to Python" in broken.reason and report.coverage == 0


def test_names_the_cause_of_a_recompile():
    class Growing:
        def __init__(self):
            self.block = Block()

        def run(self, x):
            return [self.block(x[:rows]) for rows in (2, 3, 4)]

    (recompile,) = vitrify.explain(Growing().run, (torch.randn(4, 16),)).recompiles
    assert (recompile.part, recompile.count) == ("block", 1)
    assert "expected 2, actual 3" in recompile.reason and "dynamic=True" in recompile.advice
    assert recompile.location.startswith(inspect.getfile(Block))


def test_names_a_value_that_recompiles_every_call():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        @torch.no_grad()
        def forward(self, x):
            self.calls += 1
            return x * self.calls

    (recompile,) = vitrify.explain(Counting(), (torch.ones(4),)).recompiles
    assert "forward failed" in recompile.reason and "calls == 0" in recompile.reason
    assert recompile.location.startswith(line_of(Counting.forward, "self.calls += 1"))


def test_covers_each_part_of_a_pipeline():
    report = vitrify.explain(Pipeline(), (torch.randn(2, 16),), {"steps": 2})
    assert [(part.name, part.coverage, part.operations) for part in report.parts] == [
        ("encoder", 1, 2),
        ("denoiser", 1, 2),
        ("coder.decode", 1, 2),
    ]
    assert report.not_compiled == ["checker"]
    # The first two share one graph.
    assert [k.module for k in report.kernels] == [
        "encoder.linear",
        "denoiser.linear",
        "coder.linear",
    ]
    assert all(part.prepared_bytes > 0 for part in report.parts)


def test_blocks_that_share_a_graph_keep_their_names():
    model = nn.Sequential(Block(), Block(), Block())
    report = vitrify.explain(model, (torch.randn(2, 16),), regional=True)
    assert [(part.name, part.graphs) for part in report.parts] == [("Sequential", 1)]
    assert [kernel.module for kernel in report.kernels] == ["0.linear", "1.linear", "2.linear"]


def test_leaves_the_model_its_arguments_and_the_random_state():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            self.total += x.mul_(2) + torch.rand(4)
            return self.total * 2

    model, x = Stateful(), torch.ones(4)
    attributes, state = set(vars(model)), torch.get_rng_state()
    assert vitrify.explain(model, (x,)).kernels
    assert set(vars(model)) == attributes and torch.equal(torch.get_rng_state(), state)
    assert not model.total.any() and x.eq(1).all()


def test_a_compiled_object_keeps_its_options_and_its_graphs():
    pipe, x = Pipeline(), torch.randn(2, 16)
    vitrify.compile(pipe.encoder, torch_executed_ops=["aten.tanh"])
    with torch.no_grad():
        with pytest.warns(vitrify.FallbackWarning):
            pipe(x)
        report = vitrify.explain(pipe, (x,))
        assert [(part.name, part.coverage) for part in report.parts] == [("encoder", 0.5)]
        assert vitrify.explain(pipe, (x,), freeze=False).coverage == 1
        before = vitrify.statistics()
        pipe(x)
    after = vitrify.statistics()
    assert (after.graphs, after.runs) == (before.graphs, before.runs + 1)


@pytest.mark.parametrize("study", [vitrify.explain, vitrify.profile, vitrify.find_divergence])
def test_keeps_neither_prepared_weights_nor_the_model(study):
    model, held = Block(), prepared_bytes()
    report = study(model, (torch.randn(2, 16),))
    assert vitrify.statistics().prepared_bytes == held
    watched = weakref.ref(model.linear.weight)
    del model
    gc.collect()
    assert watched() is None, report


def test_sees_through_torch_compile():
    compiled, x = torch.compile(Block(), backend="vitrify"), torch.randn(2, 16)
    with torch.no_grad():
        compiled(x)
    report = vitrify.explain(compiled, (x,))
    assert [kernel.module for kernel in report.kernels] == ["linear"]
    assert report.compile_seconds["tracing Python (Dynamo)"] > 0


def test_shows_each_layers_quantization():
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
    report = vitrify.explain(model, (torch.randn(8, 256),), quantization="int8dq")
    assert [(layer.name, layer.scheme) for layer in report.layers] == [
        ("0", "int8dq"),
        ("2", "int8dq"),
    ]
    products = [kernel for kernel in report.kernels if kernel.algorithm == "tiled product"]
    assert [kernel.module for kernel in products] == ["0", "2"]
    assert all("int" in kernel.precision for kernel in products)
    assert "int8dq" in str(report)


@pytest.mark.parametrize("scheme", ["int8wo", "int8sq"])
def test_names_the_layers_of_every_block_that_one_graph_serves(scheme):
    pipe, x = Pipeline(), torch.randn(2, 16)
    pipe.denoiser = nn.Sequential(Block(), Block(), Block())
    options = {"quantization": {"denoiser.1": scheme}, "calibration": [(x,)], "regional": True}
    layers = vitrify.explain(pipe, (x,), **options).layers
    assert [(layer.name, layer.scheme) for layer in layers if layer.part == "denoiser"] == [
        ("denoiser.0.linear", "none"),
        ("denoiser.1.linear", scheme),
        ("denoiser.2.linear", "none"),
    ]


def test_names_from_the_model_stay_text():
    report = vitrify.explain(Named(), (torch.randn(2, 16),))
    assert report.kernels[0].module == f"layers.{HOSTILE}"
    assert "[bold]" in str(report) and "\x1b" not in str(report)
    assert "&lt;img" in report._repr_html_() and "<img" not in report._repr_html_()


@pytest.mark.parametrize(
    ("model", "args", "options", "error", "message"),
    [
        (object(), (), {}, TypeError, "cannot be called"),
        (Block(), torch.ones(16), {}, TypeError, "must be a tuple"),
        (Block(), (iter([1]),), {}, TypeError, "use up"),
        (Block(), (), {"freese": False}, vitrify.OptionError, "freeze"),
        (
            lambda x: opaque(x),
            (torch.ones(4),),
            {"require_full_compilation": True},
            vitrify.CompilationError,
            OPAQUE,
        ),
    ],
)
def test_refuses_with_the_cause(model, args, options, error, message):
    with pytest.raises(error, match=message):
        vitrify.explain(model, args, **options)


def test_patterns_still_name_the_parts_of_a_compiled_pipeline():
    pipe, x = Pipeline(), torch.randn(2, 16)
    vitrify.compile(pipe, quantization={"encoder": "int8dq"})
    layers = vitrify.explain(pipe, (x,)).layers
    assert {layer.scheme for layer in layers if layer.part == "encoder"} == {"int8dq"}
    assert all(layer.scheme == "none" for layer in layers if layer.part != "encoder")
