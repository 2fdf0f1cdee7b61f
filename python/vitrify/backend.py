"""The backend that `torch.compile(model, backend="vitrify")` finds through its entry point."""

import functools
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor, fx

from vitrify import gradients, internals, nodes, records, recurrent, weights
from vitrify.debug import Log
from vitrify.errors import CompilationError, Declined
from vitrify.options import Options, parse
from vitrify.pipeline import compile_capture
from vitrify.records import GraphRecord
from vitrify.reporting import Reporter

DYNAMO_DEFAULTS = {
    # Past these limits new cases run in eager. All the models of a class share one budget, and
    # so do all of transformers' models, so Dynamo's own 8 is spent at once.
    "recompile_limit": 256,
    "accumulated_recompile_limit": 1024,
    # Otherwise a call fails if another thread happens to be tracing.
    "force_compile_during_fx_trace": True,
    # Otherwise a recurrent layer breaks the graph, and runs in eager unannounced.
    "allow_rnn": True,
}

internals.set_dynamo_defaults(DYNAMO_DEFAULTS)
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
    settings = parse(options, mode)
    record = GraphRecord(name or _location(module))
    reporter, log = Reporter(), Log(settings.debug)
    log.note(f"compiling the graph at {record.location}")

    def decline(reason: str, runner: str = "PyTorch", cause: Exception | None = None) -> None:
        message = f"the graph at {record.location} to {runner}, because {reason}"
        if settings.require_full_compilation:
            raise CompilationError(
                f"require_full_compilation is set, but Vitrify would leave {message}"
            ) from cause
        record.declined = reason
        log.note(f"left to {runner}, because {reason}")
        reporter.warn([reason], f"Vitrify leaves {message}")

    def on_training() -> bool:
        if not settings.require_full_compilation and record.declined is None:
            decline("the model is being trained")
        return record.declined is not None

    function: Callable[..., Any] = module.forward
    if device := _accelerator(module, inputs):
        decline(f"it runs on {device}, and Vitrify generates code for CPUs", "PyTorch's Inductor")
        function = internals.compile_with_inductor(module, inputs, mode)
    else:
        try:
            function = _compile(module, inputs, settings, record, log, on_training)
        except (CompilationError, *internals.DYNAMO_SIGNALS):
            raise
        except Declined as declined:
            decline(f"{declined}; for inference, call the model under torch.no_grad()")
        except Exception as fault:
            log.note(traceback.format_exc())
            decline(f"compiling it failed with {type(fault).__name__}: {fault}", cause=fault)
        else:
            reporter.warn_of_fallbacks(record.fallbacks)
    record.seconds = time.perf_counter() - start
    records.keep(record)
    return function


def _compile(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: Options,
    record: GraphRecord,
    log: Log,
    on_training: Callable[[], bool],
) -> Callable[..., Any]:
    weights.exclude_untracked_state(module, inputs)
    recomputing = None
    if gradients.are_recorded(inputs):
        recomputing = gradients.Recomputing(module, on_training)
        inputs = internals.detached_examples(inputs)
    compile_inference = functools.partial(
        compile_capture, options=options, record=record, log=log, repeatable=bool(recomputing)
    )
    function = internals.capture(module, inputs, compile_inference, _refuse_training)
    return recomputing.wrap(function) if recomputing else function


def _refuse_training(*_: object) -> NoReturn:
    raise Declined("it turns gradients on by itself")


def _accelerator(module: fx.GraphModule, inputs: Sequence[Any]) -> str | None:
    """The kind of device, other than the CPU, on which some of the graph runs."""
    values = [*inputs, *(node.meta.get("example_value") for node in module.graph.nodes)]
    devices = {value.device.type for value in values if isinstance(value, Tensor)}
    return min(devices - {"cpu", "meta"}, default=None)


def _location(module: fx.GraphModule) -> str:
    calls = (node for node in module.graph.nodes if node.op.startswith("call"))
    return nodes.location(next(calls, next(iter(module.graph.nodes))))
