"""How the backend lives in a process: loading, threads, and many models at once."""

import contextlib
import gc
import os
import shutil
import subprocess
import sys
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from checks import assert_runs_like_eager, compile_fully, last_record
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.flop_counter import FlopCounterMode

import vitrify
from vitrify import _core, records


def run_python(source, **environment):
    environment = os.environ | {"PYTHONPATH": str(Path(vitrify.__file__).parents[1])} | environment
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_importing_vitrify_does_not_import_torch():
    run_python("import sys, vitrify; vitrify.statistics(); assert 'torch' not in sys.modules")


def test_a_fresh_process_needs_no_import_and_no_compiler(tmp_path):
    source = """
        import sys, torch

        torch._dynamo.config.accumulated_recompile_limit = 77
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU()).eval()
        options = {"require_full_compilation": True}
        compiled = torch.compile(model, backend="vitrify", options=options)
        x = torch.rand(1, 3, 9, 9)
        with torch.no_grad():
            torch.testing.assert_close(compiled(x), model(x))

        statistics = sys.modules["vitrify"].statistics()
        assert statistics.runs == 1 and statistics.kernels_compiled > 0
        assert "torch._inductor.compile_fx" not in sys.modules
        assert torch._dynamo.config.accumulated_recompile_limit == 77
    """
    run_python(source, PATH="", VITRIFY_CACHE_DIR=str(tmp_path))


def test_the_extension_exports_only_its_entry_point():
    nm = shutil.which("nm") or shutil.which("nm", path=os.defpath)
    command = [nm, "--dynamic", "--defined-only", "--format=just-symbols", _core.__file__]
    assert subprocess.check_output(command, text=True).split() == ["PyInit__core"]


def test_twenty_models_of_one_class_all_stay_compiled():
    with torch._dynamo.config.patch(recompile_limit=1):  # It leaves the default set by hand.
        pass
    models = [nn.Sequential(nn.Linear(4, width), nn.ReLU()) for width in range(2, 22)]
    compiled = [torch.compile(model, backend="vitrify") for model in models]
    for pair in [*zip(compiled, models, strict=True)] * 2:
        assert_runs_like_eager(*pair, torch.randn(3, 4))


def test_identical_graphs_are_compiled_once():
    x = torch.randn(13, 3)
    first = compile_fully(lambda x: x.exp() + 4)
    assert_runs_like_eager(first, lambda x: x.exp() + 4, x)
    assert not last_record().segments[0].reused
    assert_runs_like_eager(compile_fully(lambda y: torch.exp(y) + 4), first, x)
    assert last_record().segments[0].reused
    assert_runs_like_eager(compile_fully(lambda x: x.exp() + 5), lambda x: x.exp() + 5, x)


def test_threads_may_call_while_others_compile():
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU())
    # Under fullgraph, PyTorch 2.11 sets a switch of the whole process, which threads leave on.
    compiled = torch.compile(model, backend="vitrify", options={"require_full_compilation": True})
    runs = vitrify.statistics().runs

    def work(rank):
        x = torch.randn(*[2] * rank, 16)
        with torch.no_grad():
            for _ in range(50):
                torch.testing.assert_close(compiled(x), model(x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [1, 1, 2, 3]))
    assert vitrify.statistics().runs == runs + 200


def test_a_call_runs_compiled_while_another_thread_is_tracing():
    def trace_slowly(x):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(assert_runs_like_eager, compiled, model, example).result()
        return x

    def model(x):
        return x.exp() + 1

    example = torch.randn(2, 4)
    compiled = compile_fully(model)
    assert_runs_like_eager(compiled, model, example)
    torch.fx.symbolic_trace(trace_slowly)


@pytest.mark.parametrize("where", ["layer", "all modules"])
def test_a_hook_that_comes_after_the_first_call_runs(where):
    def double(module, _, output):
        return output * 2 if isinstance(module, nn.Linear) else None

    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.randn(3, 4)
    compiled = compile_fully(lambda x: model(x) + 1)
    before = assert_runs_like_eager(compiled, lambda x: model(x) + 1, x)
    register = {"layer": model[0].register_forward_hook}.get(where, register_module_forward_hook)
    with register(double):
        assert not assert_runs_like_eager(compiled, lambda x: model(x) + 1, x).equal(before)
    assert assert_runs_like_eager(compiled, lambda x: model(x) + 1, x).equal(before)


def test_a_call_that_dynamo_abandons_does_not_keep_its_model():
    model = nn.Linear(4, 4)
    alive, compiled = weakref.ref(model), torch.compile(model, backend="vitrify", fullgraph=True)
    # Dynamo compiles nothing under this mode, and later releases raise for that as they leave.
    with contextlib.suppress(RuntimeError), FlopCounterMode(display=False):
        compiled(torch.randn(2, 4))
    del model, compiled
    gc.collect()
    assert alive() is None


def test_only_the_latest_records_are_kept_and_the_totals_count_all(monkeypatch):
    monkeypatch.setattr(records, "MOST_RECORDS", 2)
    before = vitrify.statistics()
    for rank in range(1, 4):
        compile_fully(lambda x: x.sinh() - 15)(torch.ones([3] * rank))
    after = vitrify.statistics()
    assert (after.graphs - before.graphs, after.programs - before.programs) == (3, 3)
    assert len(after.records) == 2 and after.records_since(after.graphs - 1) == (last_record(),)
