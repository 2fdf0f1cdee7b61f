"""Quantizes an exported graph, with the choices that the backend would make."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from vitrify import _core
from vitrify.debug import Log
from vitrify.errors import AccuracyWarning, InputError, OptionError
from vitrify.execution import writes
from vitrify.execution.reporting import callers_level
from vitrify.frontend.export.lowering import Lowered
from vitrify.frontend.export.paths import Key
from vitrify.frontend.export.ranges import Domain
from vitrify.frontend.export.stored import Stored
from vitrify.options import Options
from vitrify.quantization.quantization import IS_NESTED, Quantization, Signature
from vitrify.runtime import structure


def quantize(
    lowered: Lowered,
    domain: Domain,
    nesting: structure.Structure,
    example: Sequence[Tensor],
    name_layer: Callable[[str], list[str]],
    options: Options,
    log: Log,
) -> Lowered:
    """`autoquant` tries its choices on the calibration's calls, or else on `example`."""
    folds = "fold_scales" not in options.disabled_passes
    quantizer = _core.Quantizer(
        lowered.graph, folds, with_tables=True, for_gpu=options.gpu == "vitrify"
    )
    if not (layers := quantizer.layers()):
        return lowered
    if (lowered.measured or lowered.random is not None) and (
        options.calibration or options.is_automatic
    ):
        raise OptionError(
            "a model that draws random numbers, or has sizes that depend on data, cannot yet be "
            "exported with calibration or autoquant; choose a scheme such as int8dq"
        )
    kept: dict[Key, Tensor] = {
        name: tensor.detach().clone() if name in lowered.updates else tensor.detach()
        for name, tensor in lowered.tensors.items()
    }
    kept = {name: tensor.contiguous() for name, tensor in kept.items()}
    frozen = [
        i for i, key in enumerate(lowered.inputs) if key in kept and key not in lowered.updates
    ]
    options = replace(options, offload_weights=False)
    quantization = Quantization(
        quantizer, Signature(len(domain.ranges) + len(lowered.measured), frozen), options
    )

    def arguments(inputs: Sequence[Tensor]) -> list[Any]:
        point = domain.point_of([x.shape for x in inputs])
        if point is None or [x.dtype for x in inputs] != [x.dtype for x in example]:
            given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in inputs)
            raise InputError(f"the program that is being exported does not take {given}")
        values = kept | {
            position: x.detach().cpu().clone().contiguous() for position, x in enumerate(inputs)
        }
        # Only a scheme that runs the graph would read these.
        values |= (
            {} if lowered.random is None else {lowered.random: torch.zeros(0, dtype=torch.int32)}
        )
        return [
            *point.values(),
            *[0] * len(lowered.measured),
            *(values[key] for key in lowered.inputs),
        ]

    def observed(*args: Any, **kwargs: Any) -> Any:
        assert options.calibration is not None
        results = quantization.observe(options.calibration, arguments(nesting.bind(args, kwargs)))
        return structure.rebuild(nesting.result, iter(results))

    try:
        if options.calibration:
            options.calibration.run(observed)
        names = [name_layer(str(lowered.inputs[layer.source])) for layer in layers]
        graph, calibrated, choices = quantization.settle(arguments(example), names)
    finally:
        for tensor in kept.values():
            writes.forget(tensor)
    for each, choice in zip(names, choices, strict=True):
        log.note(f"{each[0] or 'a layer'}: {choice} {choice.note}")
    if count := sum(choice.note == IS_NESTED for choice in choices):
        warnings.warn(
            "Calibration does not see into a branch or a loop, nor past a Python `if` on data, "
            f"so {count} of {len(layers)} layers find their scales in each call.",
            AccuracyWarning,
            stacklevel=callers_level(),
        )
    added = {f"calibration:{number}": each for number, each in enumerate(calibrated)}
    return replace(
        lowered, graph=graph, inputs=[*lowered.inputs, *added], tensors={**lowered.tensors, **added}
    )


def layer_names(weight: str, stored: Stored, model: nn.Module | None) -> list[str]:
    """The paths of the modules that multiply by a weight."""
    names = [weight, *(alias for alias, first in stored.aliases.items() if first == weight)]
    paths = [name.rpartition(".")[0] for name in names]
    modules = (
        dict(model.named_modules(remove_duplicate=False)) if model is not None and names[1:] else {}
    )
    return [path for path in paths if not isinstance(modules.get(path), nn.Embedding)] or paths
