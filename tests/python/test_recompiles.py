"""What a graph serves that Dynamo would trace again, and where it must not."""

import contextlib
import copy
import re

import pytest
import torch
import torch.nn.functional as F
from checks import assert_same
from torch import nn

import vitrify
from vitrify import _core, releases
from vitrify.frontend.dynamo import varying_sizes

pytestmark = pytest.mark.skipif(
    not releases.is_newest(torch.__version__), reason="other releases keep Dynamo's guards"
)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def compile_fully(model):
    return vitrify.compile(model, fullgraph=True, require_full_compilation=True)


def count_graphs(model, calls):
    """Each call must give, and leave in its arguments, what it does in eager."""
    eager = copy.deepcopy(model)
    compiled, start = compile_fully(model), vitrify.statistics()
    for arguments in calls:
        theirs = copy.deepcopy(arguments)
        assert_same(compiled(*arguments), eager(*theirs))
        assert_same(arguments, theirs)
    assert vitrify.statistics().runs >= start.runs + len(calls)
    return vitrify.statistics().graphs - start.graphs


# A batch of one


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8)
        self.token, self.linear = nn.Parameter(torch.randn(1, 1, 8)), nn.Linear(8, 8)

    def forward(self, image, condition):
        x = self.norm(self.convolution(image)).relu_().flatten(2).mT
        x = torch.cat([self.token.expand(len(x), -1, -1), x + condition[:, None]], 1)
        heads = self.linear(x).view(len(condition), -1, 2, 4).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)


ORDERS = pytest.mark.parametrize("batches", [(4, 3, 1, 2), (4, 1, 3, 1), (1, 5, 1, 2)], ids=str)


@ORDERS
def test_the_second_graph_serves_every_batch(batches):
    calls = [(torch.randn(n, 3, 6 + i, 9 + i), torch.randn(n, 8)) for i, n in enumerate(batches)]
    assert count_graphs(Attending(), calls) == 2


VIEWS = {
    "permuted": lambda n: torch.randn(n, 4, 3).mT,
    "unsqueezed": lambda n: torch.randn(n, 4)[:, None],
    "selected": lambda n: torch.randn(1, n, 4)[0],
    "sliced": lambda n: torch.randn(9, 3, 4)[2 : 2 + n],
}


@ORDERS
@pytest.mark.parametrize("name", VIEWS)
def test_so_it_does_if_the_argument_is_a_view(name, batches):
    assert count_graphs(nn.Linear(4, 2), [(VIEWS[name](n),) for n in batches]) == 2


@pytest.mark.parametrize(("batches", "graphs"), [((4, 3, 1, 2), 2), ((4, 1, 3, 1), 3)], ids=str)
def test_a_stride_that_follows_the_batch_does_not_show_that_in_a_batch_of_one(batches, graphs):
    calls = [(torch.randn(3, n, 4).transpose(0, 1),) for n in batches]
    assert count_graphs(nn.Linear(4, 2), calls) == graphs


def through_aot_autograd(function):
    """A write to an input takes the graph there."""

    def model(count, *arguments):
        count.add_(1)
        return function(*arguments)

    return model


class Recurring(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(8, 4)

    def forward(self, x):
        return self.cell(x[:, 1], self.cell(x[:, 0]))


LAYERS = {
    "encoder": lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    "decoder": lambda: nn.TransformerDecoderLayer(8, 2, 16, batch_first=True),
    "lstm": lambda: nn.LSTM(8, 4, batch_first=True, bidirectional=True),
    "cell": Recurring,
}


@ORDERS
@pytest.mark.parametrize("name", LAYERS)
def test_so_it_does_with_layers_that_pytorch_decomposes(name, batches):
    inputs = 2 if name == "decoder" else 1
    calls = [tuple(torch.randn(n, 5, 8) for _ in range(inputs)) for n in batches]
    assert count_graphs(LAYERS[name]().eval(), calls) == 2


@ORDERS
def test_so_it_does_through_aot_autograd(batches):
    calls = [(torch.zeros(()), torch.randn(n, 3, 6, 9), torch.randn(n, 8)) for n in batches]
    assert count_graphs(through_aot_autograd(Attending()), calls) == 2


@ORDERS
def test_so_it_does_with_products_writes_and_pooling_of_the_models_own(batches):
    def model(x):
        scores = x @ x.mT
        scores[:, 0] += 1
        return F.adaptive_avg_pool2d(scores.permute(0, 3, 1, 2), 1)

    assert count_graphs(model, [(torch.randn(n, 2, 3, 4),) for n in batches]) == 2


@pytest.mark.parametrize(("batches", "programs"), [((1, 1, 1), 1), ((1, 1, 4, 1, 2), 2)], ids=str)
def test_a_batch_that_has_always_been_one_gets_its_own_kernels_but_no_trace(batches, programs):
    calls = [(torch.randn(n, 3, 6 + i, 9), torch.randn(n, 8)) for i, n in enumerate(batches)]
    assert count_graphs(Attending(), calls) == 2
    assert len(vitrify.statistics().records[-1].segments) == programs


def test_those_kernels_know_the_batch():
    compiled = compile_fully(lambda x: x.sin().sum(0))
    for length in (5, 6):
        compiled(torch.randn(1, length))

    def rows_summed(batch):
        ((kernel, *_),) = _core.time_steps(lambda: compiled(torch.randn(batch, 7)))
        return re.search(r"reduced \w+ < (\w+)", kernel)[1]

    assert rows_summed(1) == "1" and not rows_summed(3).isdigit()


@pytest.mark.parametrize("scheme", ["int8dq", "int8sq"])
def test_a_larger_batch_is_then_quantized_alike(scheme):
    samples = [(torch.randn(1, n, 64),) for n in (5, 6)]
    calibration = samples if scheme == "int8sq" else None
    compiled = vitrify.compile(
        nn.Linear(64, 32),
        quantization=scheme,
        calibration=calibration,
        require_full_compilation=True,
    )
    x = torch.randn(3, 7, 64).clamp(-1, 1)
    compiled(*samples[0])
    alone, graphs = torch.cat([compiled(row[None]) for row in x]), vitrify.statistics().graphs
    assert_same(compiled(x), alone)
    assert vitrify.statistics().graphs == graphs


def writing_to_what_may_be_a_view(x):
    y = x.sin()
    y.transpose(0, 1).contiguous().add_(1)
    return y


def checking_the_layout(x):
    return x + 1 if (x * 2).transpose(0, 1).is_contiguous() else x - 1


DIFFERENT_FOR_ONE = {
    "asking": lambda x: x + 1 if len(x) == 1 else x - 1,
    "comparing": lambda x: x + 1 if x.shape[0] > 1 else x - 1,
    "squeezing": lambda x: x.sin().squeeze() * 2,
    "counting_axes": lambda x: x * x.squeeze(0).dim(),
    "slicing": lambda x: x * len(x[:2]),
    "averaging_a_slice": lambda x: x[:2].mean(0),
    "emptying": lambda x: x[1:].flatten(0, 1).sum(0) + x,
    "chunking": lambda x: x * len(x.chunk(2)),
    "spacing": lambda x: x + torch.linspace(2, 5, len(x))[:, None, None],
    "resizing": lambda x: F.interpolate(
        x[:, :2].permute(2, 1, 0).cumsum(1), len(x), mode="linear", align_corners=True
    ),
    "writing": writing_to_what_may_be_a_view,
    "layout": checking_the_layout,
    "viewing_an_input": lambda x: x.transpose(0, 1).contiguous().mul_(2),
}


@ORDERS
@pytest.mark.parametrize("name", DIFFERENT_FOR_ONE)
def test_what_differs_for_a_batch_of_one_is_as_in_eager(name, batches):
    count_graphs(
        DIFFERENT_FOR_ONE[name], [(torch.randn(n, 5 + i, 3),) for i, n in enumerate(batches)]
    )


@pytest.mark.parametrize("name", DIFFERENT_FOR_ONE)
def test_so_it_is_after_batches_of_one_alone(name):
    calls = [(torch.randn(n, 5 + i, 3),) for i, n in enumerate((1, 1, 3, 1, 2))]
    count_graphs(DIFFERENT_FOR_ONE[name], calls)


@pytest.mark.parametrize("name", DIFFERENT_FOR_ONE)
def test_so_it_is_through_aot_autograd(name):
    calls = [(torch.zeros(()), torch.randn(n, 5, 3)) for n in (4, 3, 1)]
    count_graphs(through_aot_autograd(DIFFERENT_FOR_ONE[name]), calls)


@pytest.mark.parametrize(
    "function",
    [lambda x: x + torch.ones(7, 1, 1), lambda x: x.sin().transpose(0, 1).view(-1) * 2],
    ids=["broadcasting", "viewing"],
)
def test_what_only_works_for_a_batch_of_one_compiles(function):
    def model(x, is_lone):
        return function(x) if is_lone else x.cos()

    calls = [(torch.randn(2, 3, 3), False), *((torch.randn(1, n, 3), True) for n in (4, 5, 6))]
    assert count_graphs(model, calls) == 2


def test_what_fails_only_for_a_batch_of_one_fails():
    compiled = vitrify.compile(lambda x: x[1] + x)
    for n in (4, 3):
        compiled(torch.randn(n, 5))
    with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)"):
        compiled(torch.randn(1, 5))


OVERLAPPING = {
    "halves": lambda x: x.chunk(2, -1),
    "itself": lambda x: (x, x[:, 1:]),
    "first_row": lambda x: (x[:1, :3], x[:1, 1:4]),
}


@pytest.mark.filterwarnings("ignore::vitrify.FallbackWarning")
@pytest.mark.parametrize("batches", [(1, 1, 3), (4, 1, 2), (4, 4, 3)], ids=str)
@pytest.mark.parametrize("name", OVERLAPPING)
def test_written_views_of_one_tensor_follow_its_size(name, batches):
    def model(one, other):
        one.add_(1)
        return other * 2

    compiled, runs = vitrify.compile(model), vitrify.statistics().runs  # PyTorch takes the views.
    for batch, length in zip(batches, (4, 5, 5), strict=True):
        ours = torch.randn(batch, length, 8)
        theirs = ours.clone()
        assert_same(compiled(*OVERLAPPING[name](ours)), model(*OVERLAPPING[name](theirs)))
        assert_same(ours, theirs)
    assert vitrify.statistics().runs >= runs + len(batches)


def test_arguments_that_shared_a_batch_may_part():
    calls = [
        (torch.randn(n, 5), torch.randn(m, 5)) for n, m in ((4, 4), (3, 3), (3, 1), (1, 6), (1, 1))
    ]
    count_graphs(lambda x, y: x @ y.T, calls)


def test_a_loop_serves_other_batches_after_batches_of_one():
    def model(x):
        start = torch.zeros((), dtype=torch.int64), x.sin()
        return torch.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y * 0.5 + x), start)[1]

    shapes = ((1, 4), (1, 5), (3, 5), (2, 6))
    assert count_graphs(model, [(torch.randn(shape),) for shape in shapes]) <= 3


def test_trying_a_batch_of_one_enters_none_of_the_graphs_modes():
    count_graphs(torch.vmap(lambda row: row.sin().sum()), [(torch.randn(n, 4),) for n in (4, 3, 1)])
    assert torch._C._functorch.peek_interpreter_stack() is None


def test_a_model_is_not_taken_for_a_cache():
    class Counting(nn.Linear):
        def get_seq_length(self, x):
            return len(x)

    assert count_graphs(Counting(4, 2), [(torch.randn(3, 4),)]) == 1


# The dtype of a timestep

STEPS = [
    torch.tensor(7),
    torch.tensor(2.5),
    torch.tensor(1 / 3, dtype=torch.float64),
    torch.tensor(9),
]


def embed(x, step):
    return x * step[None].to(x.device).expand(len(x))[:, None].float()


def test_an_argument_that_is_only_converted_may_have_any_dtype():
    assert count_graphs(embed, [(torch.randn(2, 3), step) for step in STEPS]) == 1


def test_it_may_also_have_any_stride():
    steps = [torch.tensor(7).expand(2), torch.tensor([2.5, 1]), torch.arange(4.0)[::2]]
    assert (
        count_graphs(lambda x, t: x * t[:, None].float(), [(torch.randn(2, 3), t) for t in steps])
        == 1
    )


def writing_to_the_conversion(x, step):
    return x * step[None].float().add_(1)


SHOWING_THE_DTYPE = {
    "attribute": lambda x, t: embed(x, t) + (t.dtype == torch.int64),
    "method": lambda x, t: embed(x, t) + t[None].is_floating_point(),
    "function": lambda x, t: embed(x, t) + torch.is_floating_point(t),
    "class": lambda x, t: embed(x, t) + isinstance(t, torch.FloatTensor),
    "bytes": lambda x, t: embed(x, t) + t.element_size(),
    "itemsize": lambda x, t: embed(x, t) + t.itemsize,
    "promotion": lambda x, t: embed(x, t).to((t[None] + x).dtype),
    "arithmetic": lambda x, t: embed(x, t * 2**24 + 1 - t * 2**24),
    "result": lambda x, t: (embed(x, t), t[None] + 0),
    "cast": lambda x, t: x * t[None].to(torch.int32).float(),
    "write": writing_to_the_conversion,
}


@pytest.mark.parametrize("name", SHOWING_THE_DTYPE)
def test_a_dtype_that_shows_is_guarded(name):
    calls = [(torch.randn(2, 3), step.clone()) for step in STEPS]
    assert count_graphs(SHOWING_THE_DTYPE[name], calls) >= 3


# Parameters that are frozen or thawed


class Scaling(nn.Linear):
    def __init__(self, factor):
        super().__init__(4, 4)
        self.factor = factor

    def forward(self, x):
        return super().forward(x) * self.factor(self)


def graphs_after_freezing(model, mode=contextlib.nullcontext):
    eager, x = copy.deepcopy(model), torch.randn(3, 4)
    compiled = torch.compile(model, backend="vitrify", fullgraph=True)
    with mode():
        compiled(x)
        start = vitrify.statistics().graphs
        for wanted in (False, True):
            expected, actual = (each.requires_grad_(wanted)(x) for each in (eager, compiled))
            assert_same(actual, expected)
            assert actual.requires_grad == expected.requires_grad
    return vitrify.statistics().graphs - start


def test_freezing_compiles_nothing_while_gradients_are_off():
    assert graphs_after_freezing(Scaling(lambda _: 2)) == 0


def test_freezing_is_seen_while_they_are_on():
    assert graphs_after_freezing(Scaling(lambda _: 2), torch.enable_grad) == 1


@pytest.mark.parametrize(
    "factor",
    [lambda m: 2 + m.weight.requires_grad, lambda m: 2 + m.weight.T.requires_grad],
    ids=["parameter", "view"],
)
def test_freezing_is_seen_by_a_model_that_asks(factor):
    assert graphs_after_freezing(Scaling(factor)) == 1


# Floats


def test_once_sizes_have_varied_a_new_float_argument_compiles_once():
    def model(x, options=None):
        return x.sin() * (1 if options is None else options["scale"])

    calls = [(torch.randn(n, 3),) for n in (2, 3)]
    calls += [(torch.randn(4, 3), {"scale": scale}) for scale in (0.5, 0.7, -2.0)]
    assert count_graphs(model, calls) == 3


# Inference mode


def made_in(is_inference, *sizes):
    with torch.inference_mode(is_inference):
        return torch.randn(sizes)


def test_inference_mode_takes_its_own_tensors_and_others_in_one_graph():
    def model(x, state):
        state.add_(x.sum(0))
        return x.sin() * state, x[1:]

    calls = [(made_in(mode, 3, 4), made_in(not mode, 4)) for mode in (True, False, True)]
    compiled, start = compile_fully(model), vitrify.statistics()
    with torch.inference_mode():
        for arguments in calls:
            theirs = copy.deepcopy(arguments)
            assert_same(compiled(*arguments), model(*theirs))
            assert_same(arguments, theirs)
            assert compiled(*arguments)[1].is_inference() == arguments[0].is_inference()
    assert vitrify.statistics().graphs == start.graphs + 1
    assert vitrify.statistics().runs == start.runs + 2 * len(calls)


def test_outside_inference_mode_its_tensors_are_told_apart():
    compiled, start = compile_fully(lambda x: x.sin()), vitrify.statistics().graphs
    for mode in (False, True):
        assert_same(compiled(x := made_in(mode, 3)), x.sin())
    assert vitrify.statistics().graphs == start + 2


def test_one_models_sizes_are_no_sign_that_anothers_vary():
    for batch in (2, 3):
        assert count_graphs(nn.Linear(4, 2), [(torch.randn(batch, 4),)]) == 1
    assert count_graphs(nn.Linear(4, 2), [(torch.randn(n, 4),) for n in (4, 5)]) == 2


# The sides of an image


@pytest.mark.parametrize(
    ("shapes", "graphs"), [(((2, 8), (3, 8), (3, 11)), 3), (((2, 8), (2, 11), (3, 8)), 2)], ids=str
)
def test_most_models_keep_their_sides_until_one_changes(shapes, graphs):
    calls = [(torch.randn(n, 3, side, side + 1), torch.randn(n, 8)) for n, side in shapes]
    assert count_graphs(Attending(), calls) == graphs


def test_sides_that_have_not_changed_are_known_to_the_kernels():
    compiled = compile_fully(nn.Conv2d(3, 8, 3))
    for batch in (2, 3):
        compiled(torch.randn(batch, 3, 8, 9))

    def symbols(*shape):
        steps = _core.time_steps(lambda: compiled(torch.randn(shape)))
        return len({name for kernel, *_ in steps for name in re.findall(r"\bs\d+", kernel)})

    assert [symbols(5, 3, 8, 9), symbols(5, 3, 8, 12), symbols(4, 3, 8, 9)] == [1, 3, 1]


def padding_to_fit(x):
    for _ in range(3):
        x = F.avg_pool1d(F.pad(x, (0, -x.size(2) % 3)), 3, 2)
    return x


@pytest.mark.parametrize(("most", "graphs"), [(32, 4), (2, 3)])
def test_sizes_whose_arithmetic_is_intricate_stay_fixed_until_there_are_many(
    most, graphs, monkeypatch
):
    monkeypatch.setattr(varying_sizes, "MOST_FIXED_SHAPES", most)
    shapes = ((2, 100), (2, 110), (5, 110), (2, 120), (3, 130))
    assert count_graphs(padding_to_fit, [(torch.randn(n, 2, m),) for n, m in shapes]) == graphs


# Tests whose answer does not matter

calls_made = []


def is_noted():
    calls_made.append(None)
    return False


SHORT_CIRCUITS = {
    "value": (lambda n, mask: n > 3 and mask is None, 2),
    "branch": (lambda n, mask: 2 if n == 3 and mask is None else 3, 2),
    "either": (lambda n, mask: n > 3 or mask is not None, 2),
    "deciding": (lambda n, mask: n > 3 and mask is not None, 3),
    "another_value": (lambda n, mask: (n > 3 and None) is None, 3),
    "branches": (lambda n, mask: 2 if n > 3 else 3, 3),
    "effect": (lambda n, mask: (n > 3 and is_noted()) + len(calls_made) - len(calls_made), None),
    "failing": (lambda n, mask: n > 9 and missing, 2),  # noqa: F821
}


@pytest.mark.parametrize("name", SHORT_CIRCUITS)
def test_a_size_is_guarded_only_where_its_test_decides(name):
    test, graphs = SHORT_CIRCUITS[name]
    calls_made.clear()
    calls = [(torch.randn(n, 2), torch.ones(2)) for n in (5, 3, 4, 2)]
    found = count_graphs(lambda x, mask: x * 2 if test(len(x), mask) in (1, 2) else x + 1, calls)
    assert found == graphs if graphs else len(calls_made) == 2 * 2


# A module's floats


class Adapted(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.scaling = {"style": 1.0}

    def forward(self, x):
        return x + super().forward(x) * self.scaling["style"]


@pytest.mark.parametrize("changes", [((3, 1.0), (3, 0.5)), ((2, 0.5), (3, 0.5))], ids=str)
def test_the_second_graph_serves_every_float_in_a_modules_dictionary(changes):
    eager = copy.deepcopy(model := Adapted())
    compiled, start = compile_fully(model), vitrify.statistics().graphs
    for batch, scale in ((2, 1.0), *changes, (4, 0.0), (1, 1.0), (5, -0.3)):
        model.scaling["style"] = eager.scaling["style"] = scale
        assert_same(compiled(x := torch.randn(batch, 4)), eager(x))
    assert vitrify.statistics().graphs == start + 2
