"""The backend that `torch.compile(model, backend="vitrify")` finds through its entry point."""

import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from vitrify import _core, cache_notice, records
from vitrify._torch import compiled_calls, counts, dynamo, fakes, scope
from vitrify.errors import CompilationError, Declined, Fault
from vitrify.execution import weights
from vitrify.execution.reporting import Reporter
from vitrify.frontend.dynamo import frame_driver, graph_cache, handover
from vitrify.lowering import nodes, recurrent
from vitrify.options import parse

scope.install()
compiled_calls.install()
counts.install()
fakes.install()
recurrent.keep_whole()
frame_driver.install()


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
        scope.replace_option("calibration", reporter.options.calibration)
    if why := handover.reason(module, inputs, reporter.options):
        function = handover.to_inductor(module, inputs, why, reporter)
    else:
        function = _compile_or_fall_back(module, inputs, reporter)
    if reporter.record.declined and not reporter.record.operations:
        reporter.record.operations = sum(node.op.startswith("call") for node in module.graph.nodes)
    reporter.record.seconds = time.perf_counter() - start
    records.keep(reporter.record)
    return function


backend.__name__ = "vitrify"  # Dynamo knows a backend that is given as a function by this.


def _compile_or_fall_back(
    module: fx.GraphModule, inputs: Sequence[Any], reporter: Reporter
) -> Callable[..., Any]:
    try:
        cache_notice.warn_if_unusable()
        weights.exclude_caches(module, inputs)
        function = graph_cache.find_or_compile(module, inputs, reporter)
    except (CompilationError, *dynamo.SIGNALS):
        raise
    except MemoryError as fault:
        # Declining would last, whereas the next call may find memory.
        raise dynamo.OutOfMemory(f"compiling ran out of memory: {fault}") from fault
    except Declined as declined:
        reporter.fall_back(f"{declined}; for inference, call the model under torch.no_grad()")
    except _core.DeviceError as obstacle:
        reporter.fall_back(str(obstacle), cause=obstacle)
    except Fault as fault:
        reporter.log.note(traceback.format_exc())
        reporter.fall_back(str(fault), cause=fault, location=fault.location)
    except Exception as fault:
        reporter.log.note(traceback.format_exc())
        reporter.fall_back(f"compiling it failed with {type(fault).__name__}: {fault}", cause=fault)
    else:
        reporter.warn_of_fallbacks()
        return function
    return module.forward


def _location(module: fx.GraphModule) -> str:
    calls = (node for node in module.graph.nodes if node.op.startswith("call"))
    return nodes.location(next(calls, next(iter(module.graph.nodes))))
