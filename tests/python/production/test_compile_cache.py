"""A later process traces nothing that an earlier one has, unless something has changed.

Most tests stand in for a new process: they reset Dynamo, and import the model's file again.
"""

import importlib.util
import json
import sys

import pytest
import torch
from checks import assert_runs_like_eager, compile_fully, last_record
from footprint import collect
from serving import run_python
from torch.nn.attention import SDPBackend, sdpa_kernel

import vitrify
from vitrify import releases

pytestmark = pytest.mark.usefixtures("cache", "no_gradients")

SOURCE = """
import functools
import torch
from torch import nn

SCALE = 2.0
SETTINGS = {"shift": 1}

def helper(x, power=2):
    return abs(x.tanh()) ** power

def make_closure(offset):
    return lambda x: x + offset

closure = make_closure(3)

def decorated(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args) * 5
    return wrapper

class Config:
    gate = True
    @property
    def width(self):
        return 4

class Base(nn.Module):
    bias = 7
    def finish(self, x):
        return x - self.bias
    @staticmethod
    def fold(x):
        return x.cumsum(1)

class Model(Base):
    def __init__(self):
        super().__init__()
        self.config = Config()
        self.layer = nn.Linear(8, 8)
        self.activation = nn.ReLU()
        self.norm = nn.LayerNorm(8, eps=1e-5)

    @decorated
    def forward(self, x):
        x = self.norm(self.activation(self.layer(x)))
        x = closure(helper(x) * SCALE + SETTINGS["shift"])
        if self.config.gate:
            x = x * x.sigmoid()
        # BETWEEN
        return super().finish(self.fold(x))[:, : self.config.width]
"""

EDITS = {
    "forward": ("x * x.sigmoid()", "x * x.cos()"),
    "a function": ("x.tanh()", "x.sin()"),
    "a hidden builtin": ("SCALE = 2.0", "SCALE = 2.0; abs = torch.cos"),
    "a default": ("power=2", "power=3"),
    "a global": ("SCALE = 2.0", "SCALE = 2.5"),
    "an entry": ('"shift": 1', '"shift": 2'),
    "a closure's cell": ("make_closure(3)", "make_closure(4)"),
    "a closure's code": ("x + offset", "x - offset"),
    "a decorator": ("* 5", "* 6"),
    "a configuration": ("gate = True", "gate = False"),
    "a property": ("return 4", "return 5"),
    "a class attribute": ("bias = 7", "bias = 8"),
    "an inherited method": ("x - self.bias", "x + self.bias"),
    "a static method": ("cumsum(1)", "cumsum(0)"),
    "a new override": (
        "class Model(Base):\n",
        "class Model(Base):\n    fold = staticmethod(torch.exp)\n",
    ),
    "a layer's class": ("nn.ReLU()", "nn.GELU()"),
    "a layer's setting": ("eps=1e-5", "eps=0.5"),
    "a missing bias": ("Linear(8, 8)", "Linear(8, 8, bias=False)"),
    "a hook": (
        "self.config = Config()",
        "self.config = Config(); self.after = lambda m, i, y: y + 1",
        "eps=1e-5)",
        "eps=1e-5); self.norm.register_forward_hook(self.after)",
    ),
    "a patched function of PyTorch's": (
        "SCALE = 2.0",
        "SCALE = 2.0; PATCH.setattr(nn.functional, 'relu', lambda x, inplace: x.abs())",
    ),
    "a patched method of PyTorch's": (
        "SCALE = 2.0",
        "SCALE = 2.0; PATCH.setattr(nn.ReLU, 'forward', lambda self, x: x.abs())",
    ),
}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives two copies of the model in a source, as a new process would find them."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def start(source=SOURCE):
        torch.compiler.reset()
        collect()
        (path := tmp_path / "users_model.py").write_text(source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        module.PATCH = monkeypatch
        monkeypatch.setitem(sys.modules, path.stem, module)
        spec.loader.exec_module(module)
        model, plain = module.Model().eval(), module.Model().eval()
        plain.load_state_dict(model.state_dict())
        return model, plain

    return start


def in_place(model, **options):
    return vitrify.compile(model, require_full_compilation=True, **options)


def spared(compiled, plain, *inputs):
    """What the cache did for each graph of a call, whose answer is checked."""
    before = vitrify.statistics().graphs
    assert_runs_like_eager(compiled, plain, *(inputs or [torch.randn(3, 8)]))
    return [record.cached for record in vitrify.statistics().records_since(before)]


FRONT_ENDS = {"tracing": in_place, "capture": compile_fully}
each_front_end = pytest.mark.parametrize("saving", FRONT_ENDS)


@each_front_end
def test_a_second_process_builds_no_code(saving, tmp_path):
    (tmp_path / "users_model.py").write_text(SOURCE)
    script = """
        import json, sys, torch, vitrify
        from torch._dynamo.utils import counters
        sys.path.insert(0, sys.argv[1])
        from users_model import Model

        model, x = Model().eval().requires_grad_(False), torch.randn(3, 8)
        expected = model(x)
        if sys.argv[2] == "tracing":
            model = vitrify.compile(model, require_full_compilation=True)
        else:
            model = torch.compile(model, backend="vitrify")
        torch.testing.assert_close(model(x), expected)
        (record,) = vitrify.statistics().records
        emitted = record.segments[0].report.kernels_emitted
        print(json.dumps([record.cached, emitted > 0, counters["stats"]["calls_captured"] > 0]))
    """
    first, second = (json.loads(run_python(script, tmp_path, saving)) for _ in range(2))
    assert first == [None, True, True]
    assert second == [saving, False, saving == "capture"]


@pytest.mark.parametrize("edit", EDITS)
def test_what_has_been_edited_is_traced_again(edit, start):
    def run(source):
        model, plain = start(source)
        return spared(in_place(model), plain)

    assert [run(SOURCE), run(SOURCE)] == [[None], ["tracing"]]
    source, texts = SOURCE, EDITS[edit]
    for old, new in zip(texts[::2], texts[1::2], strict=True):
        assert source.count(old) == 1
        source = source.replace(old, new)
    assert run(source) == [None]


@pytest.mark.skipif(not releases.is_newest(torch.__version__), reason="it would fix the batch")
def test_a_graph_that_has_met_only_batches_of_one_serves_others_in_the_next_process(start):
    def run(*shapes):
        model, plain = start()
        compiled = in_place(model)
        return [spared(compiled, plain, torch.randn(*shape, 8)) for shape in shapes]

    assert run((1, 5), (1, 6)) == [[None], [None]]
    assert run((1, 5), (1, 7), (3, 6), (1, 5)) == [["tracing"], ["tracing"], [], []]


def test_a_builtin_that_another_module_comes_to_hide(start):
    model, _ = start()

    def function(x):
        return model(x)

    def run():
        torch.compiler.reset()
        return spared(in_place(function), function)

    assert [run(), run()] == [[None], ["tracing"]]
    sys.modules["users_model"].abs = torch.cos
    assert run() == [None]


def test_an_edit_that_is_undone_finds_its_entry_again(start):
    edited = SOURCE.replace("x.tanh()", "x.sin()")
    outcomes = []
    for source in (SOURCE, edited, SOURCE, edited):
        model, plain = start(source)
        outcomes += spared(in_place(model), plain)
    assert outcomes == [None, None, "tracing", "tracing"]


@each_front_end
def test_other_options_modes_decompositions_and_releases_miss(saving, start, monkeypatch):
    def run(**options):
        model, plain = start()
        return spared(FRONT_ENDS[saving](model, **options), plain)

    assert [run(), run()] == [[None], [saving]]
    assert run(max_autotune=True) == [None]
    with sdpa_kernel(SDPBackend.MATH):
        assert run() == [None]
    with monkeypatch.context() as patch:
        patch.setattr("vitrify.build.IDENTITY", "another build")
        assert run() == [None]
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "git_version", "another commit")
        assert run() == [None]
    assert run() == [saving]


@each_front_end
def test_a_decomposition_of_the_users_always_has_its_say(saving, start, monkeypatch):
    def run():
        model, _ = start()
        return FRONT_ENDS[saving](model)(torch.zeros(3, 8))

    monkeypatch.setattr("vitrify.lowering.decompositions._registered", {})
    run()
    for value in (0.0, 1.0):
        vitrify.register_decomposition(torch.ops.aten.cumsum.default)(
            lambda x, *_, value=value, **__: torch.full_like(x, value)
        )
        assert run().unique().tolist() == [(value - 7) * 5]


@each_front_end
def test_conditions_on_sizes_are_kept_with_the_graph(saving, start):
    def function(x):
        return x[:20] + (1 if x.shape[0] > 22 else 2)

    def run(*sizes):
        start()
        compiled = FRONT_ENDS[saving](function, dynamic=True)
        return [spared(compiled, function, torch.randn(rows, 8)) for rows in sizes]

    assert run(24, 30) == [[None], []]
    assert run(25, 40) == [[saving], []]
    assert run(21) == [[None]]
    assert run(22) == [[saving]]
    run(17, 26, 21, 1)


def test_sizes_vary_as_they_would_have_without_the_cache(start):
    for expected in (None, "tracing"):
        model, plain = start()
        compiled = in_place(model)
        outcomes = [spared(compiled, plain, torch.randn(rows, 8)) for rows in (3, 5, 7)]
        assert outcomes == [[expected], [expected], []]


def test_a_model_with_a_graph_break(start):
    source = SOURCE.replace("# BETWEEN", "x = x + 1 if x.sum() > -1e9 else x")
    source = source.replace("    @decorated\n", "")
    for expected in (None, "tracing"):
        model, plain = start(source)
        assert spared(vitrify.compile(model), plain) == [expected] * 2


def test_what_the_model_does_to_python_objects_is_done_again(start):
    source = SOURCE.replace("# BETWEEN", "self.last = x; SETTINGS['seen'] = [x + 1]")
    for expected in (None, "tracing"):
        model, _ = start(source)
        in_place(model)(torch.randn(3, 8))
        assert last_record().cached == expected
        (seen,) = sys.modules["users_model"].SETTINGS["seen"]
        torch.testing.assert_close(seen, model.last + 1)


def test_a_loaded_frame_still_sees_changes(start):
    in_place(start()[0])(torch.randn(3, 8))
    model, plain = start()
    assert spared(in_place(model), plain) == ["tracing"]
    for each in (model, plain):
        each.layer.weight.data[2] = 1
    assert spared(model, plain) == []
    model.config.gate = plain.config.gate = False
    assert spared(model, plain) == [None]


@each_front_end
@pytest.mark.parametrize("damage", ["flipped", "cut short", "removed"])
def test_each_damaged_entry_is_a_miss(saving, damage, start, cache):
    def run():
        model, plain = start()
        return spared(FRONT_ENDS[saving](model), plain)

    run()
    for entry in sorted(cache.rglob("*.entry")):
        data = entry.read_bytes()
        half = len(data) // 2
        rest = bytes([data[half] ^ 1]) + data[half + 1 :] if damage == "flipped" else b""
        entry.unlink() if damage == "removed" else entry.write_bytes(data[:half] + rest)
        run()
    assert run() == [saving]


@each_front_end
def test_a_cache_without_room_is_not_used(saving, start, cache, monkeypatch):
    monkeypatch.setenv("VITRIFY_CACHE_MB", "0")
    for _ in range(2):
        model, plain = start()
        assert spared(FRONT_ENDS[saving](model), plain) == [None]
    assert not list(cache.rglob("*.entry"))
