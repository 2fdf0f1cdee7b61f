"""A snapshot of memory stands for most of Dynamo's guards.

Each case changes one thing after the model has settled, and must see eager's new answer.
"""

import collections
import dataclasses
import enum
import gc
import sys
import types
import weakref

import pytest
import torch
from checks import assert_runs_like_eager
from torch import nn
from torch.nn.modules import module as modules

import vitrify
from vitrify._torch.guards import checking

pytestmark = pytest.mark.usefixtures("no_gradients")

SCALE = 2
TABLE = {"first": 1, "second": 2}
THIS = sys.modules[__name__]


class Way(enum.Enum):
    UP = 1
    DOWN = 2


@dataclasses.dataclass(slots=True)
class Slotted:
    step: int = 1


class Forwarding:
    """Its attributes come from code, which no snapshot can stand for."""

    def __init__(self):
        self.values = {"amount": 1}

    def __getattr__(self, name):
        if name == "amount":
            return self.values[name]
        raise AttributeError(name)


def helper(x, power=2, *, shift=1):
    return x.tanh() ** power + shift


def other_helper(x, power=2, *, shift=1):
    return x.sin() ** power + shift


def adder(offset):
    return lambda x: x + offset


class Inner(nn.Module):
    factor = 3

    def forward(self, x):
        return x * self.factor


class OtherInner(Inner):
    def forward(self, x):
        return x - self.factor


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), Inner(), nn.Linear(4, 4))
        self.heads = nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Tanh()})
        self.norm = nn.BatchNorm1d(4)
        self.mask = nn.Buffer(torch.ones(4))
        self.plain = torch.ones(4)
        self.config = types.SimpleNamespace(gate=True, name="sum", way=Way.UP, ratio=0.5)
        self.sizes, self.pair, self.flags = [1, 2], (Slotted(), [2]), {"on"}
        self.steps = collections.OrderedDict(add=1, mul=2)
        self.slotted, self.forwarding, self.closure = Slotted(), Forwarding(), adder(1)
        self.optional = None

    def forward(self, x):
        x = self.norm(self.layers(x)) * self.mask + self.plain
        for head in self.heads.values():
            x = head(x)
        for name, value in self.steps.items():
            x = getattr(x, name)(value)
        for value in TABLE.values():
            x = x * 0.5 + value
        x = self.closure(helper(x) * SCALE) * self.config.ratio + sum(self.sizes)
        x = x + self.pair[1][0] + self.slotted.step + self.forwarding.amount
        x = x + ("on" in self.flags) + hasattr(self, "extra") + (self.optional is None)
        x = x + self.config.gate + (self.config.way is Way.UP) + self.plain.dim()
        return getattr(x, self.config.name)(0)


def double(module, inputs, output):
    return output * 2


def double_input(module, inputs):
    return inputs[0] * 2


def reordered(dictionary):
    first = next(iter(dictionary))
    dictionary[first] = dictionary.pop(first)


def ones(*shape):
    return nn.Parameter(torch.ones(shape))


OF_THE_MODEL = {
    "a flag": lambda m: setattr(m.config, "gate", False),
    "a string": lambda m: setattr(m.config, "name", "mean"),
    "an enum": lambda m: setattr(m.config, "way", Way.DOWN),
    "a float": lambda m: setattr(m.config, "ratio", 0.25),
    "all attributes": lambda m: setattr(m.layers[2], "__dict__", vars(m.layers[2]) | {"factor": 1}),
    "an item": lambda m: m.sizes.__setitem__(0, 5),
    "a length": lambda m: m.sizes.append(5),
    "a list in a tuple": lambda m: m.pair[1].__setitem__(0, 5),
    "a set": lambda m: m.flags.clear(),
    "an entry": lambda m: m.steps.update(mul=3),
    "an order": lambda m: m.steps.move_to_end("add"),
    "a slot": lambda m: setattr(m.slotted, "step", 4),
    "what __getattr__ gives": lambda m: m.forwarding.values.update(amount=4),
    "a cell": lambda m: setattr(m.closure.__closure__[0], "cell_contents", 4),
    "a new attribute": lambda m: setattr(m, "extra", 1),
    "a new submodule": lambda m: setattr(m, "extra", nn.ReLU()),
    "None": lambda m: setattr(m, "optional", 1),
    "a shadowed class attribute": lambda m: setattr(m.layers[2], "factor", 5),
    "a class": lambda m: setattr(m.layers[2], "__class__", OtherInner),
    "an instance's forward": lambda m: setattr(m.layers[1], "forward", torch.abs),
    "a layer": lambda m: m.layers.__setitem__(1, nn.GELU()),
    "one more layer": lambda m: m.layers.append(nn.Tanh()),
    "the order of layers": lambda m: reordered(m.heads._modules),
    "a layer's setting": lambda m: setattr(m.norm, "eps", 0.5),
    "training": lambda m: m.norm.train(),
    "a hook": lambda m: m.layers[0].register_forward_hook(double),
    "a pre-hook": lambda m: m.layers[3].register_forward_pre_hook(double_input),
    "a parameter": lambda m: setattr(m.layers[0], "weight", ones(4, 4)),
    "no bias": lambda m: setattr(m.layers[0], "bias", None),
    "tied weights": lambda m: setattr(m.layers[3], "weight", m.layers[0].weight),
    "a buffer": lambda m: setattr(m, "mask", torch.arange(4.0)),
    "a buffer's shape": lambda m: setattr(m.mask, "data", torch.arange(3.0)[:, None]),
    "a buffer's dtype": lambda m: setattr(m.mask, "data", torch.arange(4)),
    "a weight's strides": lambda m: m.layers[0].weight.t_(),
    "a weight's memory": lambda m: setattr(m.layers[0].weight, "data", torch.eye(4)),
    "a weight's values": lambda m: m.layers[0].weight.data.mul_(2),
    "swapped tensors": lambda m: torch.utils.swap_tensors(m.plain, torch.arange(4.0)),
    "a tensor's rank": lambda m: m.plain.unsqueeze_(0),
}

SHARED = {
    "a global": lambda patch: patch.setattr(THIS, "SCALE", 3),
    "a global's entry": lambda patch: patch.setitem(TABLE, "first", 5),
    "a global's order": lambda patch: reordered(TABLE),
    "a function": lambda patch: patch.setattr(THIS, "helper", other_helper),
    "a function's code": lambda patch: patch.setattr(helper, "__code__", other_helper.__code__),
    "a default": lambda patch: patch.setattr(helper, "__defaults__", (3,)),
    "a keyword's default": lambda patch: patch.setitem(helper.__kwdefaults__, "shift", 3),
    "a class attribute": lambda patch: patch.setattr(Inner, "factor", 5),
    "a new class attribute": lambda patch: patch.setattr(Model, "extra", 1, raising=False),
    "a shadowed builtin": lambda patch: patch.setattr(THIS, "sum", max, raising=False),
    "a function of PyTorch's": lambda patch: patch.setattr(
        nn.functional, "relu", lambda x, inplace: x.abs()
    ),
    "a hook on all modules": lambda patch: patch.setitem(modules._global_forward_hooks, -1, double),
}


@pytest.fixture
def settled(monkeypatch):
    """A compiled model whose guards are Vitrify's, its eager twin, and an input."""
    model, plain, x = Model().eval(), Model().eval(), torch.randn(3, 4)
    plain.load_state_dict(model.state_dict())
    vitrify.compile(model)
    for _ in range(3):
        assert_runs_like_eager(model, plain, x)
    with monkeypatch.context() as patch:
        verdicts, objection = [], checking.Guards.objection
        patch.setattr(checking.Guards, "_bind", None)
        patch.setattr(checking.Guards, "objection", lambda *a: verdicts.append(objection(*a)))
        model(x)
    assert verdicts == [None]
    return model, plain, x


@pytest.mark.parametrize("change", OF_THE_MODEL)
def test_a_change_to_the_model_is_seen(change, settled):
    model, plain, x = settled
    before = plain(x)
    for each in (model, plain):
        OF_THE_MODEL[change](each)
    for _ in range(2):
        assert not torch.allclose(assert_runs_like_eager(model, plain, x), before)


@pytest.mark.parametrize("change", SHARED)
def test_a_change_to_what_it_uses_is_seen(change, settled, monkeypatch):
    model, plain, x = settled
    before = plain(x)
    SHARED[change](monkeypatch)
    assert not torch.allclose(assert_runs_like_eager(model, plain, x), before)


def test_other_inputs_and_modes_are_seen(settled):
    model, plain, x = settled
    for other in (torch.randn(4, 3).T, torch.randn(5, 4), nn.Parameter(x)):
        assert_runs_like_eager(model, plain, other)
    with torch.enable_grad():
        assert model(x).requires_grad
    assert_runs_like_eager(model.double(), plain.double(), x.double())


def test_a_change_that_is_undone_or_beside_the_point_compiles_nothing(settled):
    model, plain, x = settled
    model.config.gate = False
    model(x)
    graphs = vitrify.statistics().graphs
    for call in range(6):
        model.calls = call
        model.config.gate = plain.config.gate = bool(call % 2)
        model.sizes = [1, 2]
        assert_runs_like_eager(model, plain, x)
    assert vitrify.statistics().graphs == graphs


def test_one_tensor_given_twice_is_told_from_two():
    def function(a, b):
        return a + b if a is b else a - b

    compiled, x = vitrify.compile(function), torch.randn(3)
    for inputs in [(x, x), (x, x.clone()), (x, x)] * 2:
        assert_runs_like_eager(compiled, function, *inputs)


def test_torch_compile_has_the_same_guards_unless_they_are_filtered():
    def answers(**options):
        model = Model().eval()
        compiled, x = torch.compile(model, backend="vitrify", options=options), torch.randn(3, 4)
        assert_runs_like_eager(compiled, model, x)
        model.steps.move_to_end("add")
        model.config.gate = False
        return compiled(x), model(x)

    torch.testing.assert_close(*answers())
    torch.compiler.reset()
    assert not torch.allclose(*answers(guard_filter_fn=lambda guards: [False] * len(guards)))


def test_compiling_in_place_takes_a_filter_too_whatever_the_cache_holds():
    def follows_a_change(**options):
        torch.compiler.reset()
        model, eager, x = Model().eval(), Model().eval(), torch.randn(3, 4)
        eager.load_state_dict(model.state_dict())
        assert_runs_like_eager(vitrify.compile(model, **options), eager, x)
        model.config.gate = eager.config.gate = False
        return torch.allclose(model(x), eager(x), atol=1e-5)

    assert follows_a_change()
    assert not follows_a_change(guard_filter_fn=lambda guards: [False] * len(guards))
    assert follows_a_change(guard_filter_fn=lambda guards: [True] * len(guards))
    assert follows_a_change()
    with pytest.raises(vitrify.OptionError, match="guard_filter_fn must be a function"):
        vitrify.compile(Model(), guard_filter_fn=True)


def test_the_stance_that_skips_guards_still_finds_the_right_graph():
    model, x = Model().eval(), torch.randn(3, 4)
    compiled = torch.compile(model, backend="vitrify")
    for skips in (False, True):
        with torch.compiler.set_stance(skip_guard_eval_unsafe=skips):
            for model.config.gate in (True, False):
                assert_runs_like_eager(compiled, model, x)


def test_guards_keep_nothing_alive():
    model, x = vitrify.compile(Model().eval()), torch.randn(3, 4)
    for _ in range(3):
        model(x)
    references = [weakref.ref(each) for each in (model, model.layers[0], model.mask, x)]
    del model, x
    for _ in range(3):
        gc.collect()
    assert [reference() for reference in references] == [None] * 4
