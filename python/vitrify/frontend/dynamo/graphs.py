"""Compiles one of Dynamo's graphs, and calls it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import fx

from vitrify import _core, _torch
from vitrify._torch import aliases, aot, direct, dynamo
from vitrify._torch.call_traces import Unsuited
from vitrify.errors import Declined, Misdescribed
from vitrify.execution import gradients
from vitrify.execution.overlaps import Overlaps
from vitrify.execution.reporting import Reporter
from vitrify.frontend.dynamo import watching
from vitrify.frontend.dynamo.pipeline import compile_capture
from vitrify.frontend.dynamo.wrapper_code import Wrapper
from vitrify.lowering import effects, nodes, strides
from vitrify.lowering.builder import ASSERTIONS


@dataclass(eq=False)
class CompiledGraph:
    """Falls back to Dynamo's graph: the captured one relies on strides that eager may not give."""

    compiled: aot.Function
    eager: Callable[..., Any]
    reporter: Reporter
    recomputing: gradients.Recomputing | None
    overlaps: Overlaps | None
    has_side_effects: bool
    can_repeat_assertions: bool

    @property
    def is_portable(self) -> bool:
        return isinstance(self.compiled, Wrapper) and self.compiled.is_portable

    @functools.cached_property
    def _function(self) -> aot.Function:
        return self.compiled.function if isinstance(self.compiled, Wrapper) else self.compiled

    def __call__(self, *arguments: Any) -> Any:
        reporter, recomputing = self.reporter, self.recomputing
        try:
            if (
                recomputing
                and recomputing.has_run_backward
                and not reporter.options.require_full_compilation
            ):
                reporter.fall_back("the model is being trained")
            elif self.overlaps and not self.overlaps.are_as_traced(arguments):
                reporter.fall_back(
                    "it writes to an input that overlaps others in a way that was not traced"
                )
            elif recomputing:
                return recomputing.tie(self._function(*arguments), arguments)
            else:
                return self._function(*arguments)
        except _core.IndexOutOfRange:
            if self.can_repeat_assertions:
                self._raise_eagers_message(arguments)
            raise
        except _core.DivisionByZero:
            raise
        except Misdescribed as fault:
            if self.has_side_effects:
                raise
            reporter.fall_back(str(fault).removesuffix("."), cause=fault)
        except _core.Error as fault:
            # No segment lets this pass once the call has had an effect, so it can start again.
            reporter.note_fault(fault)
        return self.eager(*arguments)

    def _raise_eagers_message(self, arguments: Sequence[Any]) -> None:
        """To a kernel, a failed assertion is a bad index."""
        try:
            self.eager(*arguments)
        except Exception as error:
            raise _core.IndexOutOfRange(str(error)) from error


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], reporter: Reporter
) -> CompiledGraph:
    eager = Eager(module)
    recomputing = gradients.Recomputing(module, eager) if gradients.are_expected(module) else None
    captures: list[aot.Capture] = []

    def compile_inference(capture: aot.Capture) -> aot.Function:
        captures.append(capture)
        wrapper = compile_capture(capture, reporter, repeatable=recomputing is not None)
        intercept = watching.interceptor.get()
        return wrapper if intercept is None else intercept(wrapper, capture, reporter.options)

    try:
        _require_fixed_sizes_if_intercepted(module)
        compiled = direct.capture(module, compile_inference, strides.CORRECTIONS)
    except Unsuited as reason:
        reporter.log.note(f"AOTAutograd captures it, because {reason}")
        compiled = None
    if compiled is None:
        examples = dynamo.detached_examples(inputs) if recomputing else inputs
        compiled = aot.capture(
            module, examples, compile_inference, _refuse_training, strides.CORRECTIONS
        )
    capture = captures.pop()
    written, calls = capture.written_inputs, list(effects.calls_in(capture.module))
    aliases.guard_bases(module, written)
    has_side_effects = capture.has_side_effects or any(map(effects.is_random, calls))
    asserts = any(_torch.operation_name(call.target) in ASSERTIONS for call in calls)
    return CompiledGraph(
        aliases.with_true_strides(compiled, module, written) if written else compiled,
        eager,
        reporter,
        recomputing,
        Overlaps(module, inputs, written) if written else None,
        has_side_effects,
        asserts and not (has_side_effects or any(map(effects.may_have_effect, calls))),
    )


@dataclass(frozen=True)
class Eager:
    """A module writes its `forward` only when that is first called."""

    module: fx.GraphModule

    def __call__(self, *arguments: Any) -> Any:
        return self.module.forward(*arguments)


def _require_fixed_sizes_if_intercepted(module: fx.GraphModule) -> None:
    examples = [
        node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")
    ]
    if watching.interceptor.get() and nodes.symbols(examples):
        raise Unsuited("a report will run it in PyTorch, which needs its arithmetic on sizes")


def _refuse_training(*_: object) -> NoReturn:
    raise Declined("it turns gradients on, or records them in an input")
