import math

import pytest
import torch
from checks import assert_runs_like_eager, compile_fully, compile_partly, last_record, opaque
from footprint import resident_bytes
from torch import nn

import vitrify

pytestmark = pytest.mark.filterwarnings("ignore::vitrify.FallbackWarning")


@pytest.mark.parametrize("dynamic", [None, True])
def test_many_sizes_lead_to_a_few_graphs_and_then_no_growth(dynamic):
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32)).eval()
    compiled, start = compile_fully(model, dynamic), vitrify.statistics()
    for rows in (1, 2, 3):
        assert_runs_like_eager(compiled, model, torch.randn(rows, 16))
    warm = vitrify.statistics()
    for rows in range(1, 201):
        assert_runs_like_eager(compiled, model, torch.randn(rows, 16))
    end = vitrify.statistics()
    assert end.graphs == warm.graphs <= start.graphs + 2
    assert end.prepared_bytes <= warm.prepared_bytes


@pytest.mark.parametrize("dynamic", [None, True])
def test_many_image_sizes_generate_no_more_code_and_keep_no_memory(dynamic, small_pages):
    first, second = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 3, stride=2)

    def model(x):
        tokens = second(first(x).relu()).flatten(2).mT[:, None]
        return nn.functional.scaled_dot_product_attention(tokens[:, :, :4], tokens, tokens)

    compiled, start = compile_fully(model, dynamic), vitrify.statistics()
    sizes = [(height, width) for height in range(100, 20, -4) for width in range(121, 21, -10)]
    with torch.no_grad():
        for size in sizes[::13]:
            compiled(torch.randn(1, 3, *size))
        warm, memory = vitrify.statistics(), resident_bytes()
        for size in sizes:
            compiled(torch.randn(1, 3, *size))
        # An arena kept for each size would come to tens of megabytes.
        assert resident_bytes() - memory < 8 << 20
    end = vitrify.statistics()
    assert end.kernels_generated == warm.kernels_generated
    # PyTorch's own convolution asks for new graphs on either side of certain sizes.
    assert end.graphs <= start.graphs + 5
    assert end.runs == warm.runs + len(sizes) == warm.runs + 200
    assert_runs_like_eager(compiled, model, torch.randn(1, 3, 37, 58))


SIZES = {
    "polynomial": lambda n: n * n + 2 * n - 1,
    "division": lambda n: (n - 1) // 2 + 1,
    "remainder": lambda n: n % 5 + 2,
    "extremes": lambda n: torch.sym_max(n, 12) + torch.sym_min(n, 12),
    "truncation": lambda n: int(n * 1.5),
    "ceiling": lambda n: math.ceil(n / 3),
    "inexact": lambda n: int(n * 0.7),
    "root": lambda n: int(math.sqrt(n)),
}


@pytest.mark.parametrize("kind", SIZES)
def test_sizes_are_computed_without_new_guards(kind):
    def model(x):
        size = SIZES[kind](x.size(0))
        return x.sum() + torch.arange(size) * size, size

    compiled, graphs = compile_fully(model, dynamic=True), vitrify.statistics().graphs
    for length in (9, 10, 11, 30, 47):
        assert_runs_like_eager(compiled, model, torch.rand(length))
    assert vitrify.statistics().graphs == graphs + 1


def test_an_integer_argument_may_change_its_sign():
    def model(x, n):
        return x * n + n // 2

    compiled, graphs = compile_fully(model, dynamic=True), vitrify.statistics().graphs
    for n in (5, -7, 2**40):
        assert_runs_like_eager(compiled, model, torch.arange(4), n)
    assert vitrify.statistics().graphs == graphs + 1


def test_a_float_argument_may_change():
    def model(x, scale):
        return x * scale + 1

    compiled = compile_fully(model)
    for scale in (0.5, 1.25, -3.0, 7.5):
        assert_runs_like_eager(compiled, model, torch.randn(4), scale)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x / math.sqrt(x.size(0)),
        lambda x: torch.arange(x.size(0)) * (x.size(0) / 3),
        lambda x: x.half() * (1 / x.size(0)),
        lambda x: x > 2 / x.size(0),
    ],
)
def test_a_float_may_be_computed_from_a_size(model):
    compiled = compile_fully(model, dynamic=True)
    for length in (4, 9):
        assert_runs_like_eager(compiled, model, torch.rand(length))


def test_symbolic_sizes_reach_torch_and_later_segments():
    def model(x):
        y = opaque((x + 1)[1:].t())
        return y.reshape(-1)[::2] * x.size(1), opaque(x.new_ones(x.size(0) // 2))

    compiled = compile_partly(model, dynamic=True)
    for shape in ((5, 7), (8, 3), (11, 4)):
        assert_runs_like_eager(compiled, model, torch.randn(shape))


def test_sizes_may_depend_on_data():
    def model(x):
        chosen = x[x > 0]
        count = (x < 0).sum().item()
        return chosen.exp() + 1, chosen.sum(), torch.arange(count) * 2

    compiled = compile_partly(model)
    for x in (torch.randn(20), torch.ones(20), -torch.ones(20), torch.arange(20.0) - 18):
        assert_runs_like_eager(compiled, model, x)
    assert len(last_record().fallbacks) == 1


def test_assertions_about_data_still_fire():
    def model(x, count):
        n = count.item()
        torch._check(n == x.size(0))
        return x + n

    compiled = compile_fully(model)
    assert_runs_like_eager(compiled, model, torch.ones(3), torch.tensor(3))
    with pytest.raises(RuntimeError):
        compiled(torch.ones(3), torch.tensor(4))


def test_a_float_that_the_model_stores_and_takes_back_may_change():
    class Scaled(nn.Linear):
        def forward(self, x, scale):
            self.gains["first"] *= scale
            result = super().forward(x) * self.gains["first"]
            self.gains["first"] /= scale
            return result

    model, plain, x = Scaled(4, 4), Scaled(4, 4), torch.randn(3, 4)
    model.gains, plain.gains = {"first": 2.0}, {"first": 2.0}
    plain.load_state_dict(model.state_dict())
    vitrify.compile(model, require_full_compilation=True)
    graphs = vitrify.statistics().graphs
    with torch.no_grad():
        for scale in (0.5, 0.7, 0.9, -0.3, 4.0):
            torch.testing.assert_close(model(x, scale), plain(x, scale))
            assert model.gains == plain.gains
    assert vitrify.statistics().graphs == graphs + 2


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_serves_any_batch_and_image_with_eagers_strides(layout):
    model = nn.Sequential(nn.Conv2d(4, 6, 1), nn.Conv2d(6, 6, 3, 2, 1, groups=3))
    options = {"require_full_compilation": True}
    compiled = torch.compile(model, backend="vitrify", dynamic=True, options=options)
    graphs = vitrify.statistics().graphs
    with torch.no_grad():
        for batch, height, width in ((2, 7, 9), (20, 5, 6), (3, 90, 80)):
            x = torch.randn(batch, 4, height, width).contiguous(memory_format=layout)
            torch.testing.assert_close(compiled(x), model(x), check_stride=True)
    assert vitrify.statistics().graphs == graphs + 1


@pytest.mark.parametrize(
    "use",
    [
        lambda x, s: (x - s) / (s * 0.1) + s,
        lambda x, s: x.long() * s,
        lambda x, s: x.bfloat16().mul_(s),
        lambda x, s: x.double() * (s / 3 + 1 / 7),
        lambda x, s: x.sum().half() * s,
        lambda x, s: s - x,
        lambda x, s: x.clamp(max=s),
        lambda x, s: x.add(x, alpha=s),
        lambda x, s: nn.functional.leaky_relu(x, s),
        lambda x, s: x.masked_fill(x > s, s),
        lambda x, s: x.abs() ** s,
    ],
)
def test_a_float_that_varies_is_compiled_wherever_it_is_used(use):
    compiled, x = compile_fully(lambda x, s: use(x, s)), torch.randn(5, 3) * 4
    for scale in (0.5, 0.7, -1.3, 3.0):
        assert_runs_like_eager(compiled, use, x, scale)
