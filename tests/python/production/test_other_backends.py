"""Vitrify changes nothing for the other backends of its process."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checks import assert_runs_like_eager, compile_fully
from serving import PATIENCE, in_child
from torch import nn

import vitrify
from vitrify._torch import scope

PYTORCHS = {
    "recompile_limit": 8,
    "accumulated_recompile_limit": 256,
    "allow_rnn": False,
    "skip_nnmodule_hook_guards": True,
    "invalidate_compile_context_weakrefs": None,
    "force_compile_during_fx_trace": False,
}


def settings():
    return {name: getattr(torch._dynamo.config, name) for name in PYTORCHS}


@pytest.fixture(autouse=True)
def vitrify_has_compiled():
    before = settings()
    assert_runs_like_eager(compile_fully(torch.exp), torch.exp, torch.ones(2))
    assert settings() == before


def test_another_backend_sees_pytorchs_own_settings():
    seen = []

    def other(module, _):
        seen.append(settings())
        return module

    torch.compile(lambda x: x + 1, backend=other)(torch.ones(2))
    assert seen == [settings()]
    entries = torch._dynamo.config._config
    assert {name: entries[name].default for name in PYTORCHS} == PYTORCHS
    assert PYTORCHS.keys() >= scope.SETTINGS.keys()


@torch.enable_grad()
def test_a_recurrent_layer_trains_under_another_backend():
    lstm, x, targets = nn.LSTM(3, 4), torch.randn(5, 2, 3), []

    def other(module, inputs):
        targets.extend(str(node.target) for node in module.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    def loss(x):
        return lstm(x * 2)[0].sum()

    actual = torch.autograd.grad(torch.compile(loss, backend=other)(x), lstm.weight_hh_l0)
    torch.testing.assert_close(actual, torch.autograd.grad(loss(x), lstm.weight_hh_l0))
    assert targets and not any("lstm" in target for target in targets)


def test_a_limit_that_the_user_sets_holds_for_vitrify_too():
    compiled, graphs = (
        torch.compile(lambda x: x + 1, backend="vitrify"),
        vitrify.statistics().graphs,
    )
    with torch._dynamo.config.patch(recompile_limit=1):
        for rank in (1, 2):
            compiled(torch.ones([2] * rank))
    assert vitrify.statistics().graphs == graphs + 1


@pytest.mark.parametrize("stage", ["compile", "call"])
def test_a_fork_neither_waits_for_another_backend_nor_drops_its_graphs(stage):
    entered, released, graphs = threading.Event(), threading.Event(), []

    def pause(now):
        if now == stage and threading.current_thread() is not threading.main_thread():
            entered.set()
            assert released.wait(PATIENCE)

    def other(module, _):
        graphs.append(module)
        pause("compile")
        return lambda *inputs: pause("call") or module(*inputs)

    def call_in_child():
        ready(x)
        assert len(graphs) == 2

    x, ready = torch.ones(2), torch.compile(lambda x: x + 1, backend=other)
    ready(x)
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(torch.compile(lambda x: x * 2, backend=other), x)
        try:
            assert entered.wait(PATIENCE)
            in_child(call_in_child)
        finally:
            released.set()
        busy.result()
