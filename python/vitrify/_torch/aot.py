"""From Dynamo's graph to one of ATen operations, through AOTAutograd."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.variables import builder
from torch._guards import TracingContext, detect_fake_mode
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import make_fx

from vitrify._torch import (
    Operation,
    aliases,
    backports,
    interpolation,
    is_higher_order,
    mutates,
    unit_sizes,
)


@dataclass(frozen=True)
class Capture:
    """A graph of ATen operations. It is pure, but for the writes to its inputs that end it."""

    module: fx.GraphModule
    static_inputs: frozenset[int]
    """The positions of the inputs that are attributes of modules."""
    has_side_effects: bool = False
    written_inputs: Sequence[int] = ()
    """Positions among the inputs of Dynamo's graph. All that are written to are among them."""
    is_wrapped: bool = False
    """Whether AOTAutograd's wrapper calls it, to rebuild views or subclasses. If not, whatever runs
    it must count its writes, and tell Dynamo which sizes of its results vary."""


Function = Callable[..., Sequence[Any]]


def capture(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    compile_inference: Callable[[Capture], Function],
    refuse_training: Callable[..., Any],
    replacements: Mapping[Operation, Callable[..., Any]],
) -> Function:
    """Traces Dynamo's graph with AOTAutograd. Gives what `compile_inference` makes of that, in a
    wrapper if it needs one."""
    # These take half a second to import, and most graphs do without them.
    from torch._functorch.aot_autograd import aot_module_simplified
    from torch._inductor import config as inductor_config

    unwrapped = None

    def inference_compiler(traced: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        nonlocal unwrapped
        facts = TracingContext.get().fw_metadata
        assert facts is not None
        moves = any(info.mutates_metadata for info in facts.input_info)
        written = [i for i, info in enumerate(facts.input_info) if info.mutates_data]
        is_regrouped = len(examples) != len(inputs) or _has_subclasses(module)
        if written and (len(facts.input_info) != len(inputs) or _has_subclasses(module)):
            written = list(range(len(inputs)))
        is_wrapped = bool(
            is_regrouped
            or moves
            or facts.tokens
            or facts.mutated_inp_runtime_indices
            or facts.num_outputs_aliased
            or facts.grad_enabled_mutation is not None
        )
        has_side_effects = bool(written or moves or facts.tokens)
        static = frozenset(facts.static_input_indices)
        captured = Capture(traced, static, has_side_effects, written, is_wrapped)
        with unit_sizes.answering_generally(False):
            function = compile_inference(captured)
        if not is_wrapped:
            unwrapped = function

        def boxed(arguments: list[Any]) -> Sequence[Any]:
            return function(*arguments)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed

    # Inlining nested regions loses nothing: equal kernels are compiled once anyway.
    with contextlib.suppress(ImportError):
        from torch._higher_order_ops.passes.inline_invoke_subgraph import inline_invoke_subgraph

        module = inline_invoke_subgraph(module)
    _touch_operands_of_control_flow(module)
    backports.keep_checks(module)
    # The flag keeps random numbers that nothing reads, without which the later ones would differ.
    with (
        interpolation.kept_whole(),
        inductor_config.patch(fallback_random=True),
        aliases.replaying_only_safe_views(module),
        unit_sizes.within_aot_autograd(),
    ):
        wrapped: Function = aot_module_simplified(
            module,
            inputs,
            fw_compiler=refuse_training,
            inference_compiler=inference_compiler,  # type: ignore[arg-type]
            decompositions=dict(replacements),
            keep_inference_input_mutations=True,
        )
    return unwrapped or wrapped


def as_traced(function: Function) -> Function:
    """Calls a captured graph's operations as they were traced: without gradients or autocast."""

    def call(*arguments: Any) -> Sequence[Any]:
        with torch.no_grad(), torch._C._DisableAutocast():
            return function(*arguments)

    return call


_PROPAGATED = "_dynamo_propagated_dynamic_indices"
DYNAMIC_AXES = (
    _PROPAGATED
    if _PROPAGATED in inspect.unwrap(builder._automatic_dynamic).__code__.co_consts
    else "_dynamo_weak_dynamic_indices"
)
"""A tensor's attribute that tells the next graph which axes vary, as AOTAutograd's wrapper does."""


def _touch_operands_of_control_flow(module: fx.GraphModule) -> None:
    """Has an ordinary operation read each operand of a branch or a loop first.

    That brings a view of an updated tensor up to date. Control flow would do so untraced, and leave
    a fake tensor in the graph as a constant.
    """
    for part in module.modules():
        if not isinstance(part, fx.GraphModule):
            continue
        calls = [node for node in part.graph.nodes if is_higher_order(node.target)]
        for call in calls:
            for operand in call.all_input_nodes:
                if isinstance(operand.meta.get("example_value"), Tensor):
                    with part.graph.inserting_before(call):
                        part.graph.call_method("detach", (operand,))
        if calls:
            part.recompile()


def _has_subclasses(module: fx.GraphModule) -> bool:
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    return any(isinstance(value, Tensor) and not isinstance(value, FakeTensor) for value in values)


def trace(function: Callable[..., Any], examples: Sequence[Any], among: Any) -> fx.GraphModule:
    """Traces on the fake tensors of a graph, which also has `among`, and removes mutation."""
    mode = detect_fake_mode([examples, among])
    assert mode is not None and mode.shape_env is not None
    # Without the dispatcher, some rules for shapes are those in C++, which fix every size.
    ignoring = mode.shape_env.ignore_fresh_unbacked_symbols()
    with mode, ignoring, enable_python_dispatcher(), torch.no_grad():
        traced: fx.GraphModule = make_fx(function)(*examples)
        if any(mutates(node.target) for node in traced.graph.nodes):
            traced = make_fx(torch.func.functionalize(traced))(*examples)
    return traced


def loop(
    goes_on: Callable[..., Tensor],
    body: Callable[..., Sequence[Tensor]],
    carried: Sequence[Tensor],
    fixed: Sequence[Tensor] = (),
) -> Sequence[Tensor]:
    """`torch.while_loop` within `trace`. Both functions take all the tensors, and no other."""

    def step(*tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.clone(memory_format=torch.contiguous_format) for x in body(*tensors))

    start = tuple(x.clone(memory_format=torch.contiguous_format) for x in carried)
    results: Sequence[Tensor] = torch.ops.higher_order.while_loop(
        goes_on, step, start, tuple(fixed)
    )
    return results
