import dataclasses
import gc
import json
import math
import re
import shutil
import subprocess
import time
from html.parser import HTMLParser

import pytest
import torch
from checks import compile_fully
from subjects import HOSTILE, Block, Named, Pipeline, classifier
from torch import nn
from torch.utils.data import DataLoader

import vitrify
from vitrify.execution.comparison import leaves, worst_error
from vitrify.frontend.inplace import walk
from vitrify.frontend.inplace.call_hooks import CallHook
from vitrify.tools.reports import profile, roofline
from vitrify.tools.reports.roofline import Roofline
from vitrify.tools.reports.study import Study

PAUSE = 0.25
"""A sleep that dwarfs the few microseconds that these models compute for, and any stall."""


@pytest.fixture(autouse=True)
def no_collections():
    """Late in the suite, one collection of garbage takes longer than `PAUSE`."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="module")
def named():
    return vitrify.profile(Named(), (torch.randn(2, 16),), calls=2)


def test_counts_each_kernels_work_and_finds_what_bounds_it(monkeypatch):
    # Measured peaks would make the bounds depend on the machine's load.
    machine = Roofline("", "", 1, 100, ((1000, 100.0), (10**8, 10.0)))
    monkeypatch.setattr(roofline, "measure", lambda threads: machine)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.product = nn.Linear(256, 512, bias=False)
            self.table = nn.Embedding(1000, 64)

        def forward(self, x, ids):
            return self.product(x), self.table(ids) * 2

    report = vitrify.profile(Model(), (torch.randn(384, 256), torch.arange(10)), calls=3)
    timings = {timing.kernel.module: timing for timing in report.kernels}
    product, table = timings["product"], timings["table"]
    assert product.flops == pytest.approx(2 * 384 * 256 * 512)
    assert product.bytes == pytest.approx(4 * (384 * 256 + 256 * 512 + 384 * 512), rel=0.05)
    assert (table.flops, table.bytes) == pytest.approx((640, 80 + 2 * 4 * 640))
    assert (product.bound, table.bound) == ("compute", "memory")
    assert product.gflops == pytest.approx(product.flops / product.seconds / 1e9)
    assert product.roofline_share == pytest.approx(product.gflops / report.roofline.gflops)
    assert 0 <= report.error < 1e-5

    modules = {module.name: module for module in report.modules}
    assert modules["product"].seconds == pytest.approx(product.seconds)
    assert modules[""].seconds == pytest.approx(report.kernel_seconds)
    assert modules[""].eager_seconds > modules["product"].eager_seconds > 0
    outside = sum(activity.seconds for activity in report.outside)
    assert outside == pytest.approx(report.outside_seconds)
    assert json.loads(report.to_json())["kernels"][0]["kernel"]["algorithm"]


def test_counts_the_launches_of_a_loops_body():
    model = nn.GRU(8, 8)
    report = vitrify.profile(model, (torch.randn(7, 2, 8),), calls=1)
    products = [k for k in report.kernels if k.kernel.algorithm == "tiled product"]
    assert sorted(k.launches for k in products) == [1, 7]
    assert sum(k.flops for k in products) == 2 * (2 * 7 * 2 * 8 * 24)


def test_names_a_slow_scheduler():
    report = vitrify.profile(Pipeline(PAUSE), (torch.randn(2, 16),), calls=1)
    assert re.match(r"time outside .* (Scheduler\.)?step at .*subjects\.py:\d+", report.bottleneck)
    assert report.outside[0].seconds > report.seconds / 2
    launches = {timing.kernel.module: timing.launches for timing in report.kernels}
    assert launches == {"encoder.linear": 1, "denoiser.linear": 3, "coder.linear": 1}
    assert report.kernel_seconds + report.outside_seconds == pytest.approx(report.seconds)
    assert all(module.eager_seconds for module in report.modules)
    # Both sides drew the same noise.
    assert report.error < 1e-5


def test_the_parts_add_up_to_the_total_on_a_busy_machine(monkeypatch):
    """Each call is held up for 6 s, in another of its three kernels."""
    record, stalled = profile._record, iter(range(3))

    def with_a_stall(subject, names):
        call, victim = record(subject, names), next(stalled)
        visits = []
        for position, visit in enumerate(call.visits):
            ((number, start, _),) = visit.launches
            seconds = 7 if position == victim else 1
            launches = [(number, start, seconds)]
            visits.append(dataclasses.replace(visit, seconds=seconds + 0.5, launches=launches))
        return dataclasses.replace(call, seconds=11.5 + victim / 2, visits=visits)

    monkeypatch.setattr(profile, "_record", with_a_stall)
    report = vitrify.profile(Pipeline(), (torch.randn(2, 16), 1), calls=3)
    assert (report.seconds, report.spread) == (12, (11.5, 12.5))
    for table in (report.kernels, report.parts):
        assert [row.seconds for row in table] == pytest.approx([2, 2, 2])
    assert sum(activity.seconds for activity in report.outside) == pytest.approx(6)
    assert (report.kernel_seconds, report.outside_seconds) == pytest.approx((6, 6))
    assert "12.0 s a call (11.5 s to 12.5 s)" in str(report)


@pytest.mark.parametrize(("later", "ratio"), [(8, "4.00x;"), (1, "0.50x, within the spread;")])
def test_a_change_of_load_shows_in_eagers_spread(monkeypatch, later, ratio):
    model, record, call_eagerly, is_later = Block(), profile._record, Study.call_eagerly, []

    def compiled(*arguments):
        is_later.append(True)
        return dataclasses.replace(record(*arguments), seconds=2, visits=[])

    def eager(subject):
        assert CallHook.of(model) is None
        return dataclasses.replace(call_eagerly(subject), seconds=later if is_later else 8)

    monkeypatch.setattr(profile, "_record", compiled)
    monkeypatch.setattr(Study, "call_eagerly", eager)
    report = vitrify.profile(model, (torch.randn(2, 16),), calls=4)
    assert report.eager_spread == (later, 8)
    assert ratio in str(report)


def test_a_pipelines_parts_come_first_and_modules_have_the_paths_that_options_take():
    pipe, x = Pipeline(), torch.randn(2, 16)
    pipe.denoiser = nn.Sequential(Block(), Block())
    parts, _, modules, _ = vitrify.profile(pipe, (x, 1), calls=1).tables()
    *names, last = (row[0] for row in parts.rows)
    assert (sorted(names), last) == (["coder.decode", "denoiser", "encoder"], "outside the kernels")
    paths = [row[0] for row in modules.rows]
    assert paths[paths.index("denoiser.1") + 1] == "denoiser.1.linear"
    assert set(paths) <= set(walk.modules(pipe))
    layers = vitrify.explain(pipe, (x, 1), quantization={"denoiser.1.linear": "int8wo"}).layers
    assert [layer.name for layer in layers if layer.scheme != "none"] == ["denoiser.1.linear"]


def test_names_a_slow_data_loader():
    class Slow:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            time.sleep(PAUSE)
            return torch.ones(16)

    model = Block()

    def evaluate(loader):
        results = []
        for batch in loader:
            results.append(model(batch))
        return results

    report = vitrify.profile(evaluate, (DataLoader(Slow()),), calls=1)
    assert "__getitem__" in report.bottleneck and __file__ in report.bottleneck
    assert report.outside[0].seconds > report.seconds / 2
    assert {module.name for module in report.modules} == {"model", "model.linear"}


def test_the_trace_nests_kernels_within_modules_and_segments(tmp_path):
    report = vitrify.profile(*classifier(), calls=1)
    report.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    stacks, open_spans = [], []
    for event in (event for event in events if event["ph"] == "X"):
        start = round(event["ts"] * 1000)
        end = start + round(event["dur"] * 1000)
        open_spans = [(name, until) for name, until in open_spans if until > start]
        assert 0 <= start <= end and all(end <= until for _, until in open_spans)
        open_spans.append((event["name"], end))
        stacks.append([name for name, _ in open_spans])
    assert ["Classifier", "stem", "stem.0", "convolution + batch_norm + relu"] in stacks
    assert stacks[0] == stacks[-1] == ["outside compiled code"]


class Elements(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def assert_is_inert_and_whole(page):
    found = Elements(page)
    assert found.tags.count("svg") == 2 and {"circle", "rect", "table"} <= set(found.tags)
    assert not {"img", "script", "link"} & set(found.tags)
    assert not {"src", "href", "onerror"} & found.attributes
    assert HOSTILE.partition("\x1b")[0] in found.text


def test_the_page_stands_alone_and_keeps_names_as_text(named, tmp_path):
    named.save_html(tmp_path / "page.html")
    assert_is_inert_and_whole((tmp_path / "page.html").read_text())
    assert "\x1b" not in str(named) and "<img" not in named._repr_html_()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_reads_the_page_alike(named, tmp_path):
    named.save_html(tmp_path / "page.html")
    flags = ["--headless", "--no-sandbox", f"--user-data-dir={tmp_path}", "--dump-dom"]
    quiet = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = ["chromium", *flags, *quiet, (tmp_path / "page.html").as_uri()]
    assert_is_inert_and_whole(subprocess.check_output(command, text=True, timeout=120))


def test_a_model_with_nothing_compiled_is_all_outside(tmp_path):
    report = vitrify.profile(lambda: time.sleep(PAUSE), (), calls=1)
    assert not report.kernels and report.error is None and "<lambda>" in report.bottleneck
    report.save_html(tmp_path / "page.html")


def test_segments_show_in_torchs_profiler():
    compiled, x = compile_fully(Block()), torch.randn(2, 16)
    with torch.no_grad():
        compiled(x)
        with torch.profiler.profile() as recording:
            compiled(x)
    (name,) = (event.name for event in recording.events() if event.name.startswith("vitrify"))
    assert "2 operations" in name and "subjects.py" in name


def test_weights_come_from_where_all_of_them_fit():
    machine = Roofline("", "", 1, 100, ((1000, 100.0), (10**6, 50.0), (10**8, 10.0)))
    assert machine.memory_seconds(2000, 1000, 2000) == pytest.approx(20e-9)
    assert machine.memory_seconds(2000, 1000, 10**9) == pytest.approx(110e-9)


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ({"a": [torch.tensor([1.0, 5.0])]}, {"a": [torch.tensor([1.0, 4.0])]}, 0.25),
        (torch.tensor([math.nan, math.inf, 3]), torch.tensor([math.nan, math.inf, 2]), 0.5),
        (torch.tensor([math.nan]), torch.tensor([math.inf]), math.inf),
        (torch.ones(2).numpy(), torch.ones(3).numpy(), math.inf),
        (["cat", 1], ["cot", 1], math.inf),
        (torch.ones(0), torch.ones(0), 0),
        (None, None, None),
    ],
)
def test_measures_the_error_of_any_result(actual, expected, error):
    assert worst_error(list(leaves(actual)), list(leaves(expected))) == error
