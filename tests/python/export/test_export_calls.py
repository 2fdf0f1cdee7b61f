"""A program is called as its model was, and keeps the model's state."""

import collections
import copy
import dataclasses

import pytest
import torch
from exports import Call, assert_agrees, refusal, rows
from torch import nn
from torch.export import Dim

import vitrify
from vitrify import Input

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Options:
    shift: torch.Tensor
    scale: float


class Nested(nn.Module):
    def forward(self, x, pair, *, options, mask=None):
        y = (x + pair.first - pair.second) * options.scale + options.shift
        return {"y": y, "more": [Pair(y, x), None, "text"]}


def test_keywords_and_nesting_are_kept():
    x, a, b, c = torch.randn(4, 3)
    spec = Input((3,), name="image")
    program = vitrify.export(
        Nested(), (spec, Pair(a, a)), {"options": Options(c, 2.0), "mask": None}
    )
    assert [port.name for port in program.inputs] == [
        "image",
        "pair.first",
        "pair.second",
        "options.shift",
    ]
    result = program(x, options=Options(c, 2.0), pair=Pair(a, b))
    torch.testing.assert_close(result["y"], (x + a - b) * 2 + c)
    assert torch.equal(result["more"][0].second, x)
    assert result["more"][1:] == [None, "text"]


def test_keywords_may_come_in_any_order():
    program = vitrify.export(lambda a, b: a - b.sum(), (), {"b": torch.ones(2), "a": torch.ones(3)})
    assert program(torch.zeros(3), torch.ones(2)).tolist() == [-2, -2, -2]


def test_an_input_may_have_the_name_of_a_weight():
    class Shadowed(nn.Linear):
        def forward(self, weight):
            return super().forward(weight)

    model = Shadowed(2, 2)
    assert_agrees(vitrify.export(model, (Input((2, 2)),)), model, torch.randn(2, 2))


def test_a_method_refits_by_its_modules_names():
    class Coder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = nn.Linear(2, 3), nn.Linear(3, 2)

        def decode(self, z):
            return self.decoder(z)

    program, other = vitrify.export(Coder().decode, (Input((1, 3)),)), Coder()
    program.refit(other.state_dict())
    assert_agrees(program, other.decode, torch.randn(1, 3))


def test_tied_weights_are_stored_once_and_refit_by_either_name(tmp_path):
    model = nn.Sequential(nn.Embedding(500, 32), nn.Linear(32, 500, bias=False))
    model[1].weight = model[0].weight
    program = vitrify.export(model, (Input((3,), dtype=torch.int64),))
    program.save(tmp_path / "tied")
    assert (tmp_path / "tied").stat().st_size < 1.2 * model[0].weight.nbytes
    nn.init.normal_(model[0].weight)
    program.refit({"1.weight": model[1].weight})
    assert_agrees(program, model, torch.tensor([4, 499, 0]))


def test_weights_may_lie_in_any_order_and_be_plain_attributes():
    model = Call(
        lambda m, x: m.conv(x).permute(0, 2, 3, 1).view(-1) * m.gain, conv=nn.Conv2d(2, 3, 2)
    )
    model.to(memory_format=torch.channels_last).gain = torch.tensor([2.0])
    assert_agrees(vitrify.export(model, (Input((1, 2, 3, 3)),)), model, torch.randn(1, 2, 3, 3))


def test_only_the_tensors_that_are_used_must_be_of_a_supported_kind():
    model = Call(
        lambda m, x: x + 1,
        turns=torch.ones(2).to(torch.float8_e5m2),
        links=torch.eye(2).to_sparse(),
    )
    assert_agrees(vitrify.export(model, (Input((2,)),)), model, torch.randn(2))
    model.function = lambda m, x: x * m.turns.float()
    message = refusal(model, (Input((2,)),))
    assert "cannot hold 'turns'" in message
    assert "x * m.turns.float()" in message


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(4, 2))
        self.register_buffer("position", torch.tensor(0))
        self.register_buffer("last", torch.zeros(2), persistent=False)

    def forward(self, x):
        self.cache[self.position] = x
        self.position += 1
        earlier, self.last = self.last, x * 2
        return self.cache.sum(0) + earlier + self.cache[self.position - 1]


def test_buffers_are_state_whether_written_or_assigned():
    model = nn.Sequential(Accumulator())
    before = dict(model.named_buffers())
    program = vitrify.export(model, (Input((2,)),))
    assert all(x is before[name] and not x.any() for name, x in model.named_buffers())
    assert program.state().keys() == before.keys()
    assert not any(x.any() for x in program.state().values())
    for _ in range(4):
        assert_agrees(program, model, torch.randn(2))
    with pytest.raises(IndexError):
        program(torch.randn(2))


def test_an_input_that_the_model_writes_is_written():
    def step(cache, x):
        cache[1:].add_(x)
        return cache.sum()

    cache = torch.ones(3)
    program = vitrify.export(step, (cache, torch.ones(2)))
    assert cache.tolist() == [1, 1, 1]
    assert [port.is_written for port in program.inputs] == [True, False]
    assert_agrees(program, step, torch.randn(3), torch.randn(2))


def test_state_that_a_trace_cannot_see_is_refused_and_restored():
    def count(model, x):
        model.calls += 1
        return x * model.calls

    model, seed = Call(count, calls=0), torch.get_rng_state()
    assert "in a second call" in refusal(model, (Input((3,)),))
    assert model.calls == 0
    assert torch.equal(seed, torch.get_rng_state())


def test_a_parameter_that_is_written_through_data_is_state():
    def decay(model, x):
        model.gain.data.mul_(0.5)
        return x * model.gain

    model = Call(decay, gain=nn.Parameter(torch.ones(3)))
    program = vitrify.export(model, (Input((3,)),))
    assert model.gain.tolist() == [1, 1, 1]
    for _ in range(2):
        assert_agrees(program, model, torch.randn(3))


def test_a_buffer_that_grows_is_refused():
    def append(model, x):
        model.past = torch.cat([model.past, x])
        return model.past.sum()

    message = refusal(Call(append, past=torch.zeros(2)), (Input((1,)),))
    assert "'past' is float32[2], and the model makes it float32[3]" in message


def test_a_sum_that_cancels_is_no_mismatch():
    program = vitrify.export(lambda x: (x - x.mean()).sum(), (Input((1000,)),))
    assert abs(program(torch.randn(1000))) < 1e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes(dtype):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).to(dtype)
    x = torch.randn(2, 8, dtype=dtype)
    torch.testing.assert_close(vitrify.export(model, (x,))(x), model(x), rtol=0.05, atol=0.05)


def test_autocast_and_no_grad_within_the_model():
    def mixed(model, x):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            return model.layer(x)

    model, x = Call(mixed, layer=nn.Linear(4, 4)), torch.randn(2, 4)
    with torch.inference_mode():
        program = vitrify.export(model, (x,))
    torch.testing.assert_close(program(x), model(x), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("compile", [vitrify.compile, torch.compile])
def test_a_compiled_model_exports(compile):
    model = nn.Sequential(nn.Linear(2, 2))
    program = vitrify.export(compile(copy.deepcopy(model)), (Input((1, 2)),))
    program.refit(model.state_dict())
    assert_agrees(program, model, torch.randn(1, 2))


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x, factor, *, bias):
        self.total.add_(self.layer(x).sum(0))
        bias.mul_(2)
        return {"y": self.layer(x) * factor + bias + self.total, "rows": x.shape[0]}


@pytest.mark.parametrize("form", ["object", "functional", "file"])
def test_an_exported_program(form, tmp_path):
    model, shapes = Running(), {"x": {0: Dim("batch", max=9)}, "factor": None, "bias": None}
    exported = torch.export.export(
        model, (torch.randn(4, 3), 3), {"bias": torch.ones(2)}, dynamic_shapes=shapes
    )
    if form == "functional":
        exported = exported.run_decompositions({})
    if form == "file":
        torch.export.save(exported, tmp_path / "model.pt2")
        exported = tmp_path / "model.pt2"
    program = vitrify.export(exported)
    port = program.inputs[0]
    assert (port.name, port.min_shape, port.opt_shape, port.max_shape) == (
        "x",
        (1, 3),
        (4, 3),
        (9, 3),
    )
    assert not model.total.any()
    for batch in (1, 9):
        x, ours, theirs = torch.randn(batch, 3), torch.ones(2), torch.ones(2)
        torch.testing.assert_close(program(x, 3, bias=ours), model(x, 3, bias=theirs))
        assert torch.equal(ours, theirs)


def test_an_exported_programs_guards_hold_and_its_range_can_be_restated(tmp_path):
    model = Call(lambda m, x: x * 2 if x.shape[0] % 4 == 0 else x)
    exported = torch.export.export(model, (torch.randn(8),), dynamic_shapes=(({0: Dim.AUTO},),))
    torch.export.save(exported, tmp_path / "model.pt2")
    with pytest.raises(vitrify.InputError, match="the model, which needs"):
        vitrify.export(tmp_path / "model.pt2")(torch.randn(6))
    assert vitrify.export(exported, (rows(4, 12, 16),)).inputs[0].opt_shape == (12,)
    with pytest.raises(ValueError, match="do not suit"):
        vitrify.export(exported, (Input((8, 2)),))
    with pytest.raises(TypeError, match="float32"):
        vitrify.export(exported, (Input((8,), dtype="int64"),))


@pytest.mark.parametrize(
    ("model", "args", "error", "text"),
    [
        (nn.ReLU(), torch.ones(1), TypeError, "args must be a tuple"),
        (nn.ReLU(), (), TypeError, "cannot be called with these arguments"),
        (nn.ReLU(), (object(),), TypeError, "'input' is a"),
        (nn.ReLU(), (torch.ones(1, device="meta"),), TypeError, "meta device"),
        (3, (), TypeError, "export takes a module"),
        (__file__, (), ValueError, "cannot read"),
        (nn.Linear(1, 1, device="meta"), (torch.ones(1),), vitrify.CompilationError, "'weight'"),
    ],
)
def test_bad_arguments_are_refused(model, args, error, text):
    with pytest.raises(error, match=text):
        vitrify.export(model, args)


class Memory:
    last = None

    def swap(self, x):
        earlier, self.last = self.last, x.clone()
        return x if earlier is None else earlier


@pytest.mark.parametrize("holder", ["module", "object", "closure"])
def test_a_last_input_that_python_keeps_is_refused_and_forgotten(holder):
    memory = type("Module", (Memory, nn.Module), {"forward": Memory.swap})()
    model = {
        "module": memory,
        "object": Call(lambda m, x: m.memory.swap(x), memory=Memory()),
        "closure": lambda x: memory.swap(x),
    }[holder]
    assert "in a third call" in refusal(model, (Input((3,)),))
    assert getattr(model, "memory", memory).last is None


def test_an_attribute_that_is_only_written_is_no_state():
    def keep(model, x):
        model.seen = x * 2
        return x + 1

    assert_agrees(vitrify.export(Call(keep), (Input((3,)),)), Call(keep), torch.randn(3))


def test_a_failed_export_leaves_a_scheduler_at_its_step():
    class Scheduler:
        def __init__(self):
            self.index, self.sigmas, self.history = 0, [4.0, 3, 2, 1, 0], collections.deque()

        def step(self, x):
            self.index += 1
            self.history.append(x)
            return x * self.sigmas[self.index - 1]

    scheduler = Scheduler()
    for model in (scheduler.step, Call(lambda m, x: m.scheduler.step(x), scheduler=scheduler)):
        refusal(model, (Input((3,)),))
        assert (scheduler.index, len(scheduler.history)) == (0, 0)


def test_an_attribute_that_views_a_parameter_follows_refit():
    def build():
        model = Call(lambda m, x: x @ m.turned + m.row + m.part, layer=nn.Linear(3, 4))
        weight = model.layer.weight.detach()
        model.turned, model.row = weight.T, weight[:, 1]
        model.register_buffer("part", model.layer.bias.detach()[2:3], persistent=False)
        return model

    program, other = vitrify.export(build(), (Input((2, 3)),)), build()
    program.refit(other.state_dict())
    assert_agrees(program, other, torch.randn(2, 3))


def test_one_wrong_integer_among_thousands_is_refused():
    def rank(x):
        best = x.argmax(1)
        if torch.compiler.is_exporting():
            best[7] += 1
        return best

    assert "is wrong in 1 of 5000 elements" in refusal(rank, (Input((5000, 4)),))


def test_integers_may_differ_where_rounding_breaks_a_tie():
    def choose(model, ids):
        x = model.table(ids)
        nudge = 1 + 2**-22 if torch.compiler.is_exporting() else 1 - 2**-22
        return x * nudge > x * 1.0

    vitrify.export(Call(choose, table=nn.Embedding(2, 50)), (Input((4,), dtype=torch.int64),))
