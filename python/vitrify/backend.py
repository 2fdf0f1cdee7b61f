"""The backend that `torch.compile(model, backend="vitrify")` finds through its entry point."""

import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from torch import fx

from vitrify import _core, cache_notice, handover, internals, records
from vitrify.compiling import effects, gradients, nodes, recurrent, strides, weights
from vitrify.compiling.builder import ASSERTIONS
from vitrify.compiling.overlaps import Overlaps
from vitrify.compiling.pipeline import compile_capture
from vitrify.errors import CompilationError, Declined, Fault, Misdescribed
from vitrify.internals import aliases, aot, dynamo, fakes, frames, scope
from vitrify.options import parse
from vitrify.reporting import Reporter

scope.install()
fakes.install()
recurrent.keep_whole()


def backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. The keywords are those of `torch.compile`."""
    start = time.perf_counter()
    reporter = Reporter(name or _location(module), parse(options, mode))
    scope.guard_global_hooks(module)
    if reporter.options.calibration:
        # Dynamo compares the options of models, which it cannot do if they hold tensors.
        frames.replace_option("calibration", reporter.options.calibration)
    device = handover.accelerator(module, inputs)
    if not handover.is_ours(device, reporter.options):
        function = handover.to_inductor(module, inputs, str(device), reporter)
    else:
        function = _compile_or_decline(module, inputs, reporter)
    if reporter.record.declined and not reporter.record.operations:
        reporter.record.operations = sum(node.op.startswith("call") for node in module.graph.nodes)
    reporter.record.seconds = time.perf_counter() - start
    records.keep(reporter.record)
    return function


def _compile_or_decline(
    module: fx.GraphModule, inputs: Sequence[Any], reporter: Reporter
) -> Callable[..., Any]:
    """The fallback is Dynamo's graph: AOTAutograd's relies on strides that eager may not give."""
    try:
        function = _compile(module, inputs, reporter)
    except (CompilationError, *dynamo.SIGNALS):
        raise
    except MemoryError as fault:
        # Declining would last, whereas the next call may find memory.
        raise dynamo.OutOfMemory(f"compiling ran out of memory: {fault}") from fault
    except Declined as declined:
        reporter.decline(f"{declined}; for inference, call the model under torch.no_grad()")
    except _core.DeviceError as obstacle:
        reporter.decline(str(obstacle), cause=obstacle)
    except Fault as fault:
        reporter.log.note(traceback.format_exc())
        reporter.decline(str(fault), cause=fault, location=fault.location)
    except Exception as fault:
        reporter.log.note(traceback.format_exc())
        reporter.decline(f"compiling it failed with {type(fault).__name__}: {fault}", cause=fault)
    else:
        reporter.warn_of_fallbacks()
        return function
    return module.forward


def _compile(
    module: fx.GraphModule, inputs: Sequence[Any], reporter: Reporter
) -> Callable[..., Any]:
    cache_notice.warn_if_unusable()
    weights.exclude_caches(module, inputs)
    recomputing = None
    if gradients.are_expected(module):
        recomputing = gradients.Recomputing(module)
        inputs = dynamo.detached_examples(inputs)
    written: Sequence[int] = ()
    has_side_effects = can_repeat_assertions = False

    def note_fault(fault: Exception) -> None:
        reporter.decline(f"a call failed with {type(fault).__name__}: {fault}", cause=fault)

    def compile_inference(capture: aot.Capture) -> aot.Inference:
        nonlocal written, has_side_effects, can_repeat_assertions
        calls = list(effects.calls_in(capture.module))
        written = capture.written_inputs
        has_side_effects = capture.has_side_effects or any(map(effects.is_random, calls))
        can_repeat_assertions = not (
            has_side_effects or any(map(effects.may_have_effect, calls))
        ) and any(internals.operation_name(call.target) in ASSERTIONS for call in calls)
        token = effects.on_fault.set(note_fault)
        try:
            return compile_capture(capture, reporter, repeatable=recomputing is not None)
        finally:
            effects.on_fault.reset(token)

    compiled = aot.capture(module, inputs, compile_inference, _refuse_training, strides.CORRECTIONS)
    compiled = aliases.with_true_strides(compiled, module, written)
    if recomputing:
        compiled = recomputing.wrap(compiled)
    may_decline = not reporter.options.require_full_compilation
    overlaps = Overlaps(module, inputs, written) if written else None

    def call(*arguments: Any) -> Any:
        try:
            if recomputing and recomputing.has_run_backward and may_decline:
                reporter.decline("the model is being trained")
            elif overlaps and not overlaps.are_as_traced(arguments):
                reporter.decline(
                    "it writes to an input that overlaps others in a way that was not traced"
                )
            else:
                return compiled(*arguments)
        except _core.IndexOutOfRange:
            if can_repeat_assertions:
                _raise_eagers_message(module, arguments)
            raise
        except _core.DivisionByZero:
            raise
        except Misdescribed as fault:
            if has_side_effects:
                raise
            reporter.decline(str(fault).removesuffix("."), cause=fault)
        except _core.Error as fault:
            # No segment lets this pass once the call has had an effect, so it can start again.
            note_fault(fault)
        return module.forward(*arguments)

    return call


def _raise_eagers_message(module: fx.GraphModule, arguments: Sequence[Any]) -> None:
    """To a kernel, a failed assertion is a bad index."""
    try:
        module.forward(*arguments)
    except Exception as error:
        raise _core.IndexOutOfRange(str(error)) from error


def _refuse_training(*_: object) -> NoReturn:
    raise Declined("it turns gradients on, or records them in an input")


def _location(module: fx.GraphModule) -> str:
    calls = (node for node in module.graph.nodes if node.op.startswith("call"))
    return nodes.location(next(calls, next(iter(module.graph.nodes))))
