"""What `vitrify.compile` finds in an object, and which calls it compiles."""

import copy
import dataclasses
import functools
import io
import pickle
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checks import assert_runs_like_eager, assert_same, relative_error
from evidence import only_compiled_work
from small_models import (
    Block,
    Codec,
    Predictor,
    X,
    assert_runs_in_eager,
    compile_fully,
    used,
    with_twin,
)
from torch import nn

import vitrify
from vitrify.frontend.inplace import blocks, progress

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(4, 2), nn.GELU, lambda: nn.Sequential(Block()), lambda: nn.GRU(4, 2)]
)
def test_pytorchs_own_modules_compile_and_copy(make):
    model, twin = with_twin(make())
    assert_runs_like_eager(model, twin, X)
    assert_runs_like_eager(copy.deepcopy(model), twin, X)


@pytest.mark.parametrize(
    ("method", "part"),
    [("forward", "forward"), ("score", "score"), ("generate", "decoder.forward")],
)
def test_any_method_reaches_compiled_code(method, part):
    model, twin = with_twin()
    assert_runs_like_eager(getattr(model, method), getattr(twin, method), X)
    assert used(model) == [part]


def test_a_module_serves_alone_after_serving_within_another():
    model, twin = with_twin()
    for name in ("forward", "encoder", "score", "forward"):
        assert_runs_like_eager(getattr(model, name), getattr(twin, name), X)
    assert used(model) == ["forward", "score", "encoder.forward"]


@torch.compiler.allow_in_graph
class Scorer(Codec):
    pass


def test_a_method_is_traced_within_anothers_graph():
    scorer = compile_fully(Scorer())
    rate = compile_fully(lambda x: scorer.score(x) + 1)
    assert_runs_like_eager(rate, lambda x: Codec.score(scorer, x) + 1, X)
    assert used(scorer) == []


def test_layers_compile_in_a_loop_that_dynamo_leaves_to_python():
    class Searcher(Codec):
        def forward(self, x):
            for _ in range(3):
                x = self.decoder(self.encoder(x))
                if x.isnan().any():
                    break
            return x

    twin = Searcher()
    model = vitrify.compile(copy.deepcopy(twin))
    assert_runs_like_eager(model, twin, X)
    if sys.version_info < (3, 11):  # There Dynamo gives the loop up only as the first call ends.
        assert_runs_like_eager(model, twin, X)
    with only_compiled_work():
        model(X)


def test_code_without_tensors_and_transforms_stay_python():
    predictor, twin = with_twin(Predictor())
    assert_runs_like_eager(predictor, twin, list(X.numpy()))
    assert used(predictor) == ["model.forward"]


@dataclasses.dataclass(slots=True)
class Slotted:
    held: object


def test_the_walk_finds_modules_wherever_they_are_stored():
    class Holder:
        @property
        def lazy(self):
            raise AssertionError("a property was evaluated")

    holder, models = Holder(), [Block() for _ in range(4)]
    holder.itself = holder
    holder.stages = {"first": [Slotted(models[0])], "again": models[0]}
    holder.inner = types.SimpleNamespace(pair=(1, models[1]))
    holder.step = functools.partial(Block.__call__, models[2])
    holder.module = Block()
    holder.module.unregistered = [models[3]]
    assert compile_fully(holder) is holder
    graphs = vitrify.statistics().graphs
    for model in models:
        assert_runs_like_eager(model, functools.partial(reference_block, model), X)
    assert vitrify.statistics().graphs == graphs + 1
    assert set(used(holder)) == {
        "stages.again.forward",
        "inner.pair.1.forward",
        "step.args.0.forward",
        "module.unregistered.0.forward",
    }


def reference_block(block, x):
    return x + (x @ block.linear.weight.T + block.linear.bias).tanh()


def swish(x):
    """A function to compile."""
    return x * x.sigmoid()


@vitrify.compile(require_full_compilation=True)
def decorated(x):
    return swish(x)


def test_a_function_compiles():
    compiled = vitrify.compile(swish)
    assert (compiled.__name__, compiled.__doc__) == ("swish", swish.__doc__)
    assert vitrify.compile(compiled) is compiled
    for function in (compiled, decorated):
        assert_runs_like_eager(function, swish, X)
        assert_runs_like_eager(pickle.loads(pickle.dumps(function)), swish, X)
    assert used(compiled) == ["swish"]
    assert vitrify.restore(compiled) is swish
    assert_runs_in_eager(compiled, swish)


def test_a_function_that_runs_only_later_is_refused():
    def stream(x):
        yield swish(x)

    async def serve(x):
        return swish(x)

    for function in (stream, serve, functools.partial(stream, X)):
        with pytest.raises(TypeError, match="runs only after its call has returned"):
            vitrify.compile(function)


def test_a_decorated_method_is_given_its_object():
    class Scaler:
        gain = 3

        @vitrify.compile
        def apply(self, x):
            return decorated(x) * self.gain

    assert_runs_like_eager(Scaler().apply, lambda x: swish(x) * 3, X)


def test_a_bound_method_compiles_its_object():
    model = Codec()
    twin = copy.deepcopy(model)
    generate = compile_fully(model.generate)
    assert_runs_like_eager(generate, twin.generate, X)
    assert used(generate) == ["decoder.forward"]
    assert_runs_in_eager(vitrify.restore(generate), twin.generate)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: types.SimpleNamespace(path="a", model=None), r"path \(str\), model \(NoneType\)"),
        (lambda: "model.pt", "in this str"),
        (lambda: None, "in this NoneType"),
        (lambda: list(range(20)), "and 8 more"),
        (lambda: Codec, "is a class"),
        (lambda: [torch.compile(Block(), backend="eager")], "0 belongs to torch.compile"),
    ],
)
def test_an_object_without_modules_is_described(make, message):
    with pytest.raises(TypeError, match=message):
        vitrify.compile(make())


@pytest.mark.parametrize("options", [{"frieze": True}, {"mode": "fast"}, {"regional": "yes"}])
def test_a_bad_option_is_refused_before_anything_changes(options):
    model = Block()
    with pytest.raises(vitrify.OptionError, match=next(iter(options))):
        vitrify.compile(model, **options)
    assert vars(model).keys() == vars(Block()).keys()


def test_a_misspelt_switch_is_named():
    with pytest.raises(vitrify.OptionError, match="the nearest is 'regional'"):
        vitrify.compile(Block(), regionl=True)


def test_calibration_runs_the_object_and_serves_each_part():
    def run(stages):
        return stages["second"](stages["first"](samples))

    samples = torch.randn(32, 64)
    twin = {"first": nn.Linear(64, 64), "second": nn.Linear(64, 64)}
    options = {"quantization": {"second": "int8sq"}, "calibration": run}
    stages = compile_fully(copy.deepcopy(twin), **options)
    assert used(stages) == ["first.forward", "second.forward"]
    assert_runs_like_eager(stages["first"], twin["first"], samples)
    assert 1e-4 < relative_error(run(stages), run(twin)) < 0.05


def test_a_calibration_that_fails_leaves_nothing_compiled():
    model = Block()
    with pytest.raises(vitrify.OptionError, match="no samples"):
        vitrify.compile(model, quantization="int8sq", calibration=[])
    assert vars(model).keys() == vars(Block()).keys()


def test_threads_may_race_to_the_first_call():
    # Under fullgraph, PyTorch 2.11 sets a switch of the whole process, which threads leave on.
    twin = Predictor()
    model = vitrify.compile(copy.deepcopy(twin), require_full_compilation=True)
    pages, runs = list(X.numpy()), vitrify.statistics().runs
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(torch.no_grad()(model), [pages] * 4):
            assert_same(result, twin(pages))
    assert vitrify.statistics().runs == runs + 4


@pytest.mark.parametrize(
    ("options", "least_weights", "numbered", "parts"),
    [
        ({}, 20, False, 8),
        ({}, 21, False, 1),
        ({}, 20, True, 1),
        ({"regional": True}, 21, False, 8),
        ({"regional": False}, 20, False, 1),
        ({"require_full_compilation": True}, 20, False, 1),
    ],
)
def test_heavy_blocks_that_are_alike_share_one_graph(
    monkeypatch, options, least_weights, numbered, parts
):
    monkeypatch.setattr(blocks, "MIN_BLOCK_WEIGHTS", least_weights)
    model = nn.Sequential(*(Block() for _ in range(8)))
    for index, block in enumerate(model):
        block.index = index if numbered else 0
    twin = copy.deepcopy(model)
    graphs = vitrify.statistics().graphs
    assert_runs_like_eager(vitrify.compile(model, **options), twin, X)
    assert len(used(model)) == parts
    assert vitrify.statistics().graphs == graphs + 1


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    model = compile_fully({"[bold]unet": Block()})["[bold]unet"]
    model(X)
    shown = stream.getvalue()
    assert ("Vitrify is compiling [bold]unet" in shown) if is_terminal else shown == ""
    model(X)
    assert stream.getvalue() == shown


def test_tensors_are_found_in_a_dataclass_with_slots():
    class Unpacker(Block):
        def forward(self, batch):
            return super().forward(batch.held)

    model, twin = with_twin(Unpacker())
    assert_runs_like_eager(model, twin, Slotted(X))
    assert used(model) == ["forward"]


@pytest.mark.parametrize("holder", ["object", "module"])
def test_a_part_keeps_its_own_quantization_unless_the_whole_is_given_one(holder):
    first, second, x = nn.Linear(64, 64), nn.Linear(64, 8), torch.randn(3, 64)
    whole = nn.Sequential(first, second) if holder == "module" else [first, second]
    run = whole if holder == "module" else lambda x: second(first(x))
    exact = run(x)
    quantized = second(vitrify.compile(first, quantization="int4wo")(x))
    assert relative_error(quantized, exact) > 1e-2

    vitrify.compile(whole)
    runs = vitrify.statistics().runs
    assert_same(run(x), quantized)
    assert vitrify.statistics().runs == runs + 2
    vitrify.compile(whole, quantization=None)
    assert_same(run(x), exact)
