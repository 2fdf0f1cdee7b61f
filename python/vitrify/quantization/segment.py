"""Runs a segment with its layers quantized.

One graph serves every model of a class. Names, calibrated scales and `autoquant`'s choices belong
to one model's weights, so the first call with each set of weights settles them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from torch import Tensor, nn

from vitrify import _core
from vitrify._torch import locks
from vitrify.calibration import ByWeights
from vitrify.debug import Log
from vitrify.execution import writes
from vitrify.options import Options
from vitrify.quantization.quantization import Choice, Quantization, Signature, Variant
from vitrify.records import LayerRecord, SegmentRecord
from vitrify.schemes import AUTOMATIC


class Caller(Protocol):
    """What a front end knows of the call that is under way."""

    def layer_names(self) -> Mapping[int, list[str]]:
        """The modules that multiply by each tensor of the model, by its `id`."""

    def model(self) -> Callable[..., Any]:
        """What the user called, for a calibration that has yet to run."""


class QuantizedSegment(Quantization):
    """Takes the arguments of the graph's runner."""

    def __init__(
        self,
        quantizer: _core.Quantizer,
        names: Sequence[str],
        signature: Signature,
        caller: Caller,
        options: Options,
        log: Log,
    ) -> None:
        super().__init__(quantizer, signature, options)
        self._traced_names = names
        self._caller = caller
        self._log = log
        self._variants: ByWeights[Variant] = ByWeights()
        self._watched: list[int] | None = None

        # Compiling the likely program now reports a fault where any other would be reported.
        likely = [
            replace(choice, scheme=None) if choice.scheme == AUTOMATIC else choice
            for choice in self._requests([[name] for name in names])
        ]
        loaded = self._load(self._quantize(likely, [None] * len(likely))[0], options, log)
        self.program = loaded.program
        self.record = SegmentRecord(
            loaded.program.compiled.report, loaded.reused, device=str(signature.device)
        )
        """It describes the latest weights to be settled."""
        self._describe(likely, names)
        self._likely_layers = self.record.layers

    def __call__(self, *arguments: Any) -> list[Tensor]:
        calibration = self._options.calibration
        variant = self._variants.get(map(arguments.__getitem__, self._sources))
        if variant and variant.witness and calibration:
            if not variant.witness.agrees(self._parameters(arguments)):
                calibration.expire()
            if calibration.has_expired:
                self._variants, variant = ByWeights(), None
        if variant is None:
            with locks.settling:
                if calibration:
                    for weight in self._parameters(arguments):
                        calibration.check(weight, writes.generation(weight))
                    if calibration.is_running:
                        self._correct_names(arguments)
                        return self.observe(calibration, arguments)
                key = self._weights(arguments)
                variant = self._variants.get(key) or self._settle(arguments)
                self._variants.setdefault(key, variant)
        return variant(*arguments)

    def _parameters(self, arguments: Sequence[Any]) -> list[Tensor]:
        """What calibrated scales depend on. A buffer may be state, which changes in each call."""
        if self._watched is None:
            self._watched = [
                position
                for position in self.weight_positions
                if isinstance(arguments[position], nn.Parameter) or position in self._sources
            ]
        return [arguments[position] for position in self._watched]

    def _names(self, arguments: Sequence[Any]) -> list[list[str]]:
        owners = self._caller.layer_names()
        pairs = zip(self._weights(arguments), self._traced_names, strict=True)
        return [owners.get(id(weight), [name]) for weight, name in pairs]

    def _correct_names(self, arguments: Sequence[Any]) -> None:
        """A graph that only the samples take is never settled, and would keep the traced ones."""
        pairs = zip(self._likely_layers, self._names(arguments), strict=True)
        self._likely_layers[:] = [replace(layer, name=names[0]) for layer, names in pairs]

    def _settle(self, arguments: Sequence[Any]) -> Variant:
        key, calibration = self._weights(arguments), self._options.calibration
        names = self._names(arguments)
        if calibration and not calibration.has_started:
            calibration.run(self._caller.model())
        graph, calibrated, choices = self.settle(arguments, names)

        is_news = list(map(str, choices)) != [layer.scheme for layer in self.record.layers]
        loaded = self._load(graph, self._options, self._log if is_news else Log(False))
        variant = Variant(
            loaded, calibrated, writes.Witness(self._parameters(arguments)) if calibrated else None
        )
        self.record.report, self.record.sqnr = variant.loaded.program.compiled.report, self.sqnr
        self.record.races = loaded.program.races
        self._describe(choices, [each[0] for each in names])
        for layer in self.record.layers:
            self._log.note(f"{layer.name or 'a layer'} {layer.shape}: {layer.scheme} {layer.note}")
        if calibration:
            # What the unquantized runs prepared would otherwise stay as long as the model.
            self._forget(key)
        return variant

    def _describe(self, choices: Sequence[Choice], names: Sequence[str]) -> None:
        self.record.layers = [
            LayerRecord(
                name,
                "convolution" if layer.is_convolution else "linear",
                (layer.rows, layer.depth, layer.columns),
                str(choice),
                choice.note,
            )
            for layer, choice, name in zip(self._layers, choices, names, strict=True)
        ]
