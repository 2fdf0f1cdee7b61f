"""Decides who compiles a graph that runs on an accelerator, and gives Inductor its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from vitrify import _core
from vitrify._torch import dynamo
from vitrify.errors import OptionError
from vitrify.execution.reporting import Reporter
from vitrify.options import Options

_KEPT_BY_INDUCTOR = {"gpu", "mode", "max_autotune", "freeze", "require_full_compilation", "debug"}
"""Inductor is never told to freeze, since it would then miss changed weights."""

_FOR_CPUS_ALONE = {"quantize_attention", "quantize_depthwise"}


def reason(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> str | None:
    """Why Inductor gets the graph, if it does.

    Raises `OptionError` if whoever would compile the graph cannot do as the options say.
    """
    values = [*inputs, *(node.meta.get("example_value") for node in module.graph.nodes)]
    found = {value.device for value in values if isinstance(value, Tensor)}
    devices = sorted((each for each in found if each.type not in ("cpu", "meta")), key=str)
    obstacle = next(filter(None, (_obstacle(device, options) for device in devices)), None)
    if obstacle is not None:
        why = f"it goes to PyTorch's Inductor, which has nothing like it, because {obstacle}"
        _refuse(options.changed() - _KEPT_BY_INDUCTOR, why)
    elif devices:
        _refuse(options.changed() & _FOR_CPUS_ALONE, "Vitrify has it only for CPUs")
    return obstacle


def _obstacle(device: torch.device, options: Options) -> str | None:
    if device.type != "cuda" or torch.version.hip:  # AMD's cards go by that name too.
        return f"it runs on {'ROCm' if device.type == 'cuda' else device.type}, which Vitrify lacks"
    if options.gpu is not None:
        return "gpu='inductor' is set" if options.gpu == "inductor" else None
    try:
        _core.open_card(device.index)
    except _core.DeviceError as error:
        return str(error)
    return None


def _refuse(names: set[str], why: str) -> None:
    if names:
        raise OptionError(
            f"{', '.join(sorted(names))} cannot apply to a graph on a GPU: {why}. Leave it out, "
            "or give it only to the parts that run on the CPU"
        )


def to_inductor(
    module: fx.GraphModule, inputs: Sequence[Any], why: str, reporter: Reporter
) -> Callable[..., Any]:
    reporter.fall_back(why, backend="PyTorch's Inductor")
    options = reporter.options
    return dynamo.compile_with_inductor(module, inputs, options.mode, options.max_autotune)
