"""`vitrify.compile` on models and objects that are written here."""

import copy
import dataclasses
import functools
import gc
import inspect
import io
import pickle
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from checks import assert_runs_like_eager, assert_same, relative_error
from evidence import only_compiled_work
from torch import nn

import vitrify
from vitrify import blocks, inplace, progress

X = torch.linspace(-1, 1, 12).view(3, 4)


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.decoder = nn.Linear(4, 4)
        self.table = nn.Parameter(torch.randn(4, 4))
        self.gain = 2

    def forward(self, x, shift=0):
        return self.decoder(self.encoder(x)) * self.gain + shift

    def score(self, x):
        return (x @ self.table).sigmoid()

    def generate(self, x):
        for _ in range(3):
            x = self.decoder(x)
        return x


class Predictor(nn.Module):
    def __init__(self):
        super().__init__()
        self.transform = nn.Softsign()
        self.model = Codec()

    def forward(self, pages):
        return self.model(self.transform(torch.from_numpy(np.stack(pages))))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return x + self.linear(x).tanh()


def compile_fully(target, **options):
    return vitrify.compile(target, require_full_compilation=True, fullgraph=True, **options)


def with_twin(model=None):
    model = model or Codec()
    twin = copy.deepcopy(model)
    return compile_fully(model), twin


def used(target):
    return list(vitrify.compiled_parts(target))


def assert_runs_in_eager(function, twin):
    runs = vitrify.statistics().runs
    assert torch.equal(function(X), twin(X))
    assert vitrify.statistics().runs == runs


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def test_a_module_stays_what_it_was():
    model = Codec()
    twin = copy.deepcopy(model)
    assert compile_fully(model) is model
    assert_runs_like_eager(model, twin, X)
    assert used(model) == ["forward"]
    assert type(model) is Codec and repr(model) == repr(twin)
    assert list(model.state_dict()) == list(twin.state_dict())
    assert inspect.signature(model.forward) == inspect.signature(twin.forward)
    model.gain = twin.gain = 3
    assert_runs_like_eager(model, twin, X)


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


def through_a_file(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_a_file]
)
def test_a_copy_is_compiled_and_uses_its_own_weights(duplicate):
    model, twin = with_twin()
    before = assert_runs_like_eager(model, twin, X)
    other = duplicate(model)
    for parameter in (*other.parameters(), *twin.parameters()):
        parameter.mul_(0.5)
    for name in ("__call__", "score", "generate"):
        assert_runs_like_eager(getattr(other, name), getattr(twin, name), X)
    vitrify.restore(other)
    assert_runs_like_eager(model, lambda _: before, X)


def test_a_shallow_copy_uses_its_own_attributes():
    model, twin = with_twin()
    other = copy.copy(model)
    other.gain = twin.gain = 5
    assert_runs_like_eager(other, twin, X)


def test_a_module_with_its_own_way_of_copying_uses_its_own_weights():
    model, twin = with_twin(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)))
    other = copy.deepcopy(model)
    other.bias += 1
    twin.bias += 1
    assert_runs_like_eager(other, twin, X)


@pytest.mark.parametrize("path", ["", "encoder.0", "encoder.1"])
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_hook_runs_from_when_it_is_added_until_it_is_removed(path, is_traced):
    twin = Codec()
    model = vitrify.compile(copy.deepcopy(twin), fullgraph=is_traced)
    assert_runs_like_eager(model, twin, X)
    seen = []

    def hook(module, inputs, output):
        seen.append(output)
        return output + 1

    handles = [one.get_submodule(path).register_forward_hook(hook) for one in (model, twin)]
    assert_runs_like_eager(model, twin, X)
    graphs = vitrify.statistics().graphs
    assert_runs_like_eager(model, twin, X)
    assert len(seen) == 4
    assert_same(seen[-2], seen[-1])
    assert is_traced or vitrify.statistics().graphs == graphs
    for handle in handles:
        handle.remove()
    runs = vitrify.statistics().runs
    assert_runs_like_eager(model, twin, X)
    assert len(seen) == 4 and vitrify.statistics().runs == runs + 1


def test_compiling_twice_changes_nothing():
    model, twin = with_twin()
    assert_runs_like_eager(model, twin, X)
    graphs = vitrify.statistics().graphs
    assert compile_fully(model) is model
    assert_runs_like_eager(model, twin, X)
    assert vitrify.statistics().graphs == graphs


def test_the_latest_options_hold():
    model, twin = with_twin()
    assert_runs_like_eager(model, twin, X)
    vitrify.compile(model, torch_executed_ops=[torch.ops.aten.tanh])
    for one in (model, through_a_file(model)):
        with pytest.warns(vitrify.FallbackWarning, match="aten.tanh"):
            assert_runs_like_eager(one, twin, X)


def test_restore_leaves_no_trace():
    model, twin = with_twin()
    held = model.forward
    model.generate(X)
    assert vitrify.restore(model) is model
    for ours, theirs in zip(model.modules(), twin.modules(), strict=True):
        assert vars(ours).keys() == vars(theirs).keys()
    assert b"vitrify" not in pickle.dumps(model)
    assert_runs_in_eager(model, twin)
    assert_runs_in_eager(held, twin)
    assert vitrify.restore(model) is model and used(model) == []


def test_another_librarys_forward_is_kept():
    def doubled(inner, x):
        return inner(x) * 2

    before, after, twin = Block(), Block(), Block()
    for model in (before, after):
        model.load_state_dict(twin.state_dict())
    twin.forward = functools.partial(doubled, twin.forward)
    theirs = before.forward = functools.partial(doubled, before.forward)
    compile_fully([before, after])
    after.forward = functools.partial(doubled, after.forward)
    for model in (before, after):
        assert_runs_like_eager(model, twin, X)
        assert_runs_in_eager(vitrify.restore(model), twin)
    assert before.forward is theirs


def test_setting_aside_puts_everything_back():
    model, twin = Codec(), Codec()
    twin.load_state_dict(model.state_dict())
    compile_fully(model.decoder)(X)
    with inplace.set_aside(model) as plain:
        assert_runs_in_eager(plain, twin)
        assert_runs_like_eager(compile_fully(plain), twin, X)
    graphs = vitrify.statistics().graphs
    assert_runs_like_eager(model, twin, X)
    assert used(model) == ["decoder.forward"]
    assert vitrify.statistics().graphs == graphs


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


def test_other_tracers_see_the_original():
    model, twin = with_twin()
    model.generate(X)
    assert_runs_in_eager(torch.export.export(model, (X,)).module(), twin)
    assert_same(torch.fx.symbolic_trace(model)(X), twin(X))
    assert_runs_in_eager(torch.compile(model, backend="eager", fullgraph=True), twin)


def test_gradients_are_eagers():
    model, twin = with_twin()
    with torch.enable_grad():
        for one in (model, twin):
            one(X).sum().backward()
    assert used(model) == ["forward"]
    assert_same(model.decoder.weight.grad, twin.decoder.weight.grad)


def test_threads_may_race_to_the_first_call():
    model, twin = with_twin(Predictor())
    pages, runs = list(X.numpy()), vitrify.statistics().runs
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(torch.no_grad()(model), [pages] * 4):
            assert_same(result, twin(pages))
    assert vitrify.statistics().runs == runs + 4


def test_a_compiled_model_can_be_freed():
    model = compile_fully(Codec())
    model(X)
    weight = weakref.ref(model.decoder.weight)
    del model
    gc.collect()
    assert weight() is None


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
