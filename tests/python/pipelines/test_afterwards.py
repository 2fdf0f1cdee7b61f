"""An object that `vitrify.compile` has compiled can be copied, saved, hooked and restored."""

import copy
import functools
import gc
import inspect
import io
import pickle
import weakref

import pytest
import torch
from checks import assert_runs_like_eager, assert_same
from small_models import (
    Block,
    Codec,
    X,
    assert_runs_in_eager,
    compile_fully,
    used,
    with_twin,
)
from torch import nn

import vitrify
from vitrify.frontend.inplace import inplace

pytestmark = pytest.mark.usefixtures("no_gradients")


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


def test_a_replica_for_data_parallel_uses_its_own_attributes():
    model, twin = with_twin()
    before = assert_runs_like_eager(model, twin, X)
    replica = model._replicate_for_data_parallel()
    replica._parameters.update(model._parameters)
    replica.gain = twin.gain = 5
    torch.testing.assert_close(replica(X), twin(X))
    assert_runs_like_eager(model, lambda _: before, X)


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
        torch.compiler.reset()  # In some releases the copy would share the graph, and its warning.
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


def test_a_compiled_model_can_be_freed():
    model = compile_fully(Codec())
    model(X)
    weight = weakref.ref(model.decoder.weight)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_hook_on_all_modules_sees_those_inside_a_part(is_traced):
    if is_traced and "isolate_recompiles" not in inspect.signature(torch.compile).parameters:
        pytest.skip("this release of PyTorch would reuse the graph")
    twin = Codec()
    model = vitrify.compile(copy.deepcopy(twin), fullgraph=is_traced)
    assert_runs_like_eager(model, twin, X)
    with nn.modules.module.register_module_forward_hook(lambda module, _, output: output + 1):
        assert_runs_like_eager(model, twin, X)
    runs = vitrify.statistics().runs
    assert_runs_like_eager(model, twin, X)
    assert vitrify.statistics().runs == runs + 1


@pytest.mark.parametrize("hooks_first", [True, False])
def test_accelerates_hooks_come_and_go_without_another_compile(hooks_first):
    """diffusers takes them off and puts them back after each image of an offloaded pipeline."""
    hooks = pytest.importorskip("accelerate.hooks")

    class Doubling(hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    model = Block()
    expected = 2 * model(X)
    if not hooks_first:
        compile_fully(model)
    hooks.add_hook_to_module(model, Doubling())
    compile_fully(model)(X)
    before = vitrify.statistics()
    for _ in range(2):
        hooks.remove_hook_from_module(model)
        hooks.add_hook_to_module(model, Doubling())
        assert_same(model(X), expected)
    after = vitrify.statistics()
    assert (after.graphs, after.runs) == (before.graphs, before.runs + 2)
    assert_same(vitrify.restore(model)(X), expected)
    assert vitrify.statistics().runs == after.runs
