"""Decides who compiles a graph that runs on an accelerator, and gives Inductor its own."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from vitrify._torch import dynamo
from vitrify.errors import OptionError
from vitrify.execution.reporting import Reporter
from vitrify.options import Options

_KEPT_BY_INDUCTOR = {"gpu", "mode", "max_autotune", "freeze", "require_full_compilation", "debug"}
"""Inductor is never told to freeze, since it would then miss changed weights."""

_FOR_CPUS_ALONE = {"quantize_attention", "quantize_depthwise"}


def accelerator(module: fx.GraphModule, inputs: Sequence[Any]) -> str | None:
    """The kind of device, other than the CPU, on which some of the graph runs."""
    values = [*inputs, *(node.meta.get("example_value") for node in module.graph.nodes)]
    devices = {value.device.type for value in values if isinstance(value, Tensor)}
    return max(devices - {"cpu", "meta"}, key=lambda kind: kind != "cuda", default=None)


def is_ours(device: str | None, options: Options) -> bool:
    """Raises `OptionError` if whoever would compile the graph cannot do as the options say."""
    if device is None:
        return True
    if device == "cuda" and options.gpu == "vitrify":
        _refuse(options.changed() & _FOR_CPUS_ALONE, "Vitrify has it only for CPUs")
        return True
    _refuse(
        options.changed() - _KEPT_BY_INDUCTOR,
        f"a graph on {device} goes to PyTorch's Inductor, which has nothing like it"
        + (", unless gpu='vitrify' is set" if device == "cuda" else ""),
    )
    return False


def _refuse(names: set[str], reason: str) -> None:
    if names:
        raise OptionError(
            f"{', '.join(sorted(names))} cannot apply to a graph on a GPU: {reason}. Leave it out, "
            "or give it only to the parts that run on the CPU"
        )


def to_inductor(
    module: fx.GraphModule, inputs: Sequence[Any], device: str, reporter: Reporter
) -> Callable[..., Any]:
    why = "gpu='vitrify' is not set" if device == "cuda" else "Vitrify has no code for that"
    reporter.fall_back(f"it runs on {device}, and {why}", backend="PyTorch's Inductor")
    options = reporter.options
    return dynamo.compile_with_inductor(module, inputs, options.mode, options.max_autotune)
