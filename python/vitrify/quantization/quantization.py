"""Chooses what becomes of each layer of a graph, by the options, calibration and timing."""

import functools
import hashlib
import json
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitrify import _core, schemes
from vitrify._torch import cuda
from vitrify.calibration import Calibration, Moments
from vitrify.debug import Log
from vitrify.errors import AccuracyWarning
from vitrify.execution import programs, writes
from vitrify.execution.gpu import timing
from vitrify.execution.reporting import callers_level, topics_told
from vitrify.lowering import devices
from vitrify.options import Options
from vitrify.quantization import autoquant, gptq
from vitrify.schemes import AUTOMATIC, SCHEMES

MOST_TRIALS = 8
"""How many of the calibration's calls `autoquant` keeps. It runs them again for each plan."""

IS_NESTED = "calibration does not see into a branch or a loop"


@dataclass(frozen=True)
class Choice:
    scheme: str | None = None
    sparse: bool = False
    note: str = ""
    is_adjusted: bool = False

    @property
    def is_static(self) -> bool:
        return self.scheme in SCHEMES and SCHEMES[self.scheme].is_static

    def __str__(self) -> str:
        parts = [self.scheme, "2:4" * self.sparse, "gptq" * self.is_adjusted]
        return "+".join(filter(None, parts)) or "none"


def _without_calibration(layer: _core.Layer, static: Choice, reason: str) -> Choice:
    scheme = None if layer.is_thin else schemes.dynamic_counterpart(static.scheme or "")
    return Choice(scheme, static.sparse, reason)


class Signature(NamedTuple):
    """What a graph's runner takes: `sizes` numbers, and then its inputs."""

    sizes: int
    weights: Sequence[int]
    """Their positions among the inputs."""
    device: torch.device = devices.CPU
    on_host: Sequence[int] = ()


class Variant(NamedTuple):
    loaded: programs.Loaded
    calibrated: list[Tensor]
    """The peaks or the adjustments of each layer that has either."""
    witness: writes.Witness | None = None
    """Of the weights, if those depend on them."""

    def __call__(self, *arguments: Any) -> list[Tensor]:
        return self.loaded.run(*arguments, *self.calibrated)


class Trial:
    """A call that can be made again. It keeps no weight alive, and changes no input."""

    def __init__(self, segment: "Quantization", arguments: Sequence[Any]) -> None:
        self.segment = segment
        self._arguments = [
            weakref.ref(argument) if position in segment.weight_positions else _copy(argument)
            for position, argument in enumerate(arguments)
        ]

    def arguments(self) -> list[Any]:
        return [x() if isinstance(x, weakref.ref) else _copy(x) for x in self._arguments]

    def is_possible(self) -> bool:
        return all(x() is not None for x in self._arguments if isinstance(x, weakref.ref))


def _copy(argument: Any) -> Any:
    return argument.detach().clone() if isinstance(argument, Tensor) else argument


class Quantization:
    """Chooses what becomes of each layer of a graph, for one set of weights."""

    def __init__(self, quantizer: _core.Quantizer, signature: Signature, options: Options) -> None:
        sizes = signature.sizes
        self._signature = signature
        self.weight_positions = {sizes + position for position in signature.weights}
        self.sqnr: float | None = None
        """What `autoquant` measured last."""
        self._quantizer = quantizer
        self._layers = quantizer.layers()
        self._sources = [sizes + layer.source for layer in self._layers]
        self._uses = [
            (self._sources[:number].count(source), self._sources.count(source))
            for number, source in enumerate(self._sources)
        ]
        """Which of how many layers with its weight each is. Other shapes' graphs agree on that."""
        self._options = options
        self._observer: programs.Loaded | None = None
        self._warned = topics_told()

    def settle(
        self, arguments: Sequence[Any], names: Sequence[Sequence[str]]
    ) -> tuple[_core.Graph, list[Tensor], list[Choice]]:
        """The quantized graph, the calibrated tensors that it takes last, and what was chosen.

        Each layer has a list of names. The calibration must have run.
        """
        choices = self._requests(names)
        if any(choice.sparse for choice in choices):
            self._warn_of_pruning(choices, arguments)
        calibrated = list(map(self._peaks, self._layers, self._weights(arguments), self._uses))
        for number, choice in enumerate(choices):
            if choice.scheme and choice.is_static and calibrated[number] is None:
                scheme = schemes.dynamic_counterpart(choice.scheme)
                layer = self._layers[number]
                choices[number] = _without_calibration(layer, choice, "it was not calibrated")
                self._warn(
                    f"Weights have changed since the calibration, so {scheme} takes the place of "
                    f"{choice.scheme}. Compile again to calibrate anew."
                    if self._options.calibration and self._options.calibration.has_expired
                    else f"The calibration gave some layers no finite inputs but zeros, so they "
                    f"use {scheme} instead of {choice.scheme}. vitrify.explain names them."
                )
            elif self._options.adjusts_codes and schemes.has_groups(choice.scheme):
                calibrated[number] = self._adjustments(number, choice, arguments)
                choices[number] = replace(choice, is_adjusted=calibrated[number] is not None)
        if any(choice.scheme == AUTOMATIC for choice in choices):
            choices = self._choose(choices, calibrated, arguments)
        return *self._quantize(choices, calibrated), choices

    def _load(self, graph: _core.Graph, options: Options, log: Log) -> programs.Loaded:
        return programs.load(graph, options, log, self._signature.device, self._signature.on_host)

    def _load_for_a_while(self, graph: _core.Graph, freeze: bool = True) -> programs.Loaded:
        """A graph that only helps to choose. It is not worth a race, and must move no weight."""
        options = replace(self._options, gpu_kernels="vitrify", offload_weights=False)
        return self._load(
            graph, options if freeze else Options(gpu_kernels="vitrify", freeze=False), Log(False)
        )

    def _weights(self, arguments: Sequence[Any]) -> tuple[Tensor, ...]:
        return tuple(arguments[position] for position in self._sources)

    def _requests(self, names: Sequence[Sequence[str]]) -> list[Choice]:
        """What the options ask of each layer, as far as it can be done."""
        return [self._request(*pair) for pair in zip(self._layers, names, strict=True)]

    def _request(self, layer: _core.Layer, names: Sequence[str]) -> Choice:
        rule = schemes.rule_for(self._options.quantization or (), names)
        sparse = self._options.sparsify and not (layer.is_convolution or layer.is_table)
        if rule is None:
            return Choice(sparse=sparse)
        pattern, scheme = rule
        if scheme is None:
            return Choice(note=f"exempted by {pattern!r}")
        if layer.is_table:
            return Choice(note="autoquant seeks speed") if scheme == AUTOMATIC else Choice("int8wo")
        if scheme != AUTOMATIC and layer.is_convolution and not SCHEMES[scheme].covers_convolutions:
            return Choice(note=f"{scheme} does not cover convolutions")
        if layer.is_thin and not Choice(scheme).is_static:
            return Choice(note="only int8sq covers a convolution this thin")
        if layer.is_depthwise and not self._options.quantize_depthwise:
            return Choice(note="quantize_depthwise is off")
        if Choice(scheme).is_static and layer.is_nested:
            return _without_calibration(layer, Choice(scheme, sparse), IS_NESTED)
        return Choice(scheme, sparse)

    def _quantize(
        self, choices: Sequence[Choice], calibrated: Sequence[Tensor | None]
    ) -> tuple[_core.Graph, list[Tensor]]:
        graph = self._quantizer.quantize([(c.scheme, c.sparse, c.is_adjusted) for c in choices])
        pairs = zip(choices, calibrated, strict=True)
        return graph, [x for c, x in pairs if (c.is_static or c.is_adjusted) and x is not None]

    def _variant(self, choices: Sequence[Choice], calibrated: Sequence[Tensor | None]) -> Variant:
        graph, needed = self._quantize(choices, calibrated)
        return Variant(self._load_for_a_while(graph), needed)

    @staticmethod
    def _forget(key: Sequence[Tensor]) -> None:
        for weight in key:
            writes.forget(weight)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, AccuracyWarning, stacklevel=callers_level())

    def _warn_of_pruning(self, choices: Sequence[Choice], arguments: Sequence[Any]) -> None:
        check = self._load_for_a_while(self._quantizer.check_pruning(), freeze=False)
        (changes,) = check.run(*arguments)
        pairs = zip(choices, changes.tolist(), strict=True)
        if any(choice.sparse and changed for choice, changed in pairs):
            self._warn(
                "sparsify=True drops weights that are not zero. A model that was not trained for "
                "2:4 sparsity loses much of its accuracy."
            )

    # Calibration

    def observe(self, calibration: Calibration, arguments: Sequence[Any]) -> list[Tensor]:
        key = self._weights(arguments)
        if self._options.is_automatic:
            trials = calibration.trials.setdefault(key, [])
            if len(trials) < MOST_TRIALS:
                trials.append(Trial(self, arguments))
        adjusts = self._options.adjusts_codes
        if self._observer is None:
            self._observer = self._load_for_a_while(self._quantizer.observe(adjusts))
        results = self._observer.run(*arguments)
        for number, layer in reversed(list(enumerate(self._layers))):
            if adjusts and layer.can_be_adjusted and layer.family == number:
                self._note_moments(calibration, number, key, results.pop())
            if layer.can_be_observed:
                rows = int(results.pop())
                calibration.note(key[number], self._uses[number], results.pop(), rows)
        return results

    def _note_moments(
        self, calibration: Calibration, family: int, weights: Sequence[Tensor], activations: Tensor
    ) -> None:
        """The layers of a family share them."""
        moments = calibration.roundings.setdefault((weights[family],), {}).get(self._uses[family])
        channels = activations.shape[1]
        if not isinstance(moments, Moments) or len(moments.products) != channels:
            moments = Moments(activations.new_zeros(channels, channels))
        moments.add(activations)
        for layer, weight, use in zip(self._layers, weights, self._uses, strict=True):
            if layer.family == family and layer.can_be_adjusted:
                calibration.roundings.setdefault((weight,), {})[use] = moments

    def _adjustments(self, number: int, choice: Choice, arguments: Sequence[Any]) -> Tensor | None:
        """They are kept, so that all graphs of a model share its prepared weights."""
        calibration, layer, use = (
            self._options.calibration,
            self._layers[number],
            self._uses[number],
        )
        assert calibration is not None
        assert choice.scheme is not None
        if not layer.can_be_adjusted:
            return None
        known = calibration.roundings.get((arguments[self._sources[number]],)) or {}
        found = known.get(use)
        if isinstance(found, Moments) and len(found.products) == layer.depth:
            graph = self._quantizer.describe_rounding(number, choice.scheme)
            with torch.no_grad(), torch.autocast(self._signature.device.type, enabled=False):
                rounding = self._load_for_a_while(graph, freeze=False).run(*arguments)
                found = known[use] = gptq.adjustments(found, *rounding)
        if isinstance(found, Tensor) and found.shape == (layer.depth, layer.columns):
            return found
        self._warn(
            "Weights have changed since the calibration, so they get their nearest codes. Compile "
            "again to calibrate anew."
            if calibration.has_expired
            else "The calibration gave some layers no finite inputs but zeros, so their weights "
            "get their nearest codes. vitrify.explain names them."
        )
        return None

    def _peaks(self, layer: _core.Layer, weight: Tensor, use: tuple[int, int]) -> Tensor | None:
        calibration = self._options.calibration
        if calibration is None or not layer.can_be_observed:
            return None
        return calibration.peaks(weight, use, layer.channels)

    # autoquant

    def _choose(
        self,
        requests: Sequence[Choice],
        calibrated: Sequence[Tensor | None],
        arguments: Sequence[Any],
    ) -> list[Choice]:
        """Layers that read the same activations get one scheme, so that they can still join."""
        families: dict[int, list[int]] = {}
        for number, (layer, request) in enumerate(zip(self._layers, requests, strict=True)):
            if request.scheme == AUTOMATIC:
                families.setdefault(layer.family, []).append(number)
        timings = [
            self._time(
                family, requests[members[0]], all(calibrated[i] is not None for i in members)
            )
            for family, members in families.items()
        ]

        def choices_for(plan: autoquant.Plan) -> list[Choice]:
            choices = list(requests)
            for members, scheme, times in zip(families.values(), plan, timings, strict=True):
                note = ", ".join(f"{s or 'none'} {t * 1e3:.3g} ms" for s, t in times.items())
                for number in members:
                    choices[number] = Choice(scheme, requests[number].sparse, note)
            return choices

        key, calibration = self._weights(arguments), self._options.calibration
        kept = (calibration and calibration.trials.get(key)) or []
        trials = list(filter(Trial.is_possible, kept)) or [Trial(self, arguments)]

        def outputs(plan: autoquant.Plan) -> list[Tensor]:
            segments = {trial.segment for trial in trials}
            variants = {each: each._variant(choices_for(plan), calibrated) for each in segments}
            results = [x for trial in trials for x in variants[trial.segment](*trial.arguments())]
            self._forget(key)
            return results

        expected = outputs((None,) * len(families))
        subject = f"{list(map(str, requests))} {_sample(key)}"
        plan, self.sqnr = autoquant.recall_or_search(
            subject,
            timings,
            lambda plan: autoquant.sqnr(outputs(plan), expected),
            self._options.min_sqnr,
        )
        return choices_for(plan)

    def _time(self, family: int, request: Choice, is_calibrated: bool) -> dict[str | None, float]:
        is_convolution = self._layers[family].is_convolution
        candidates: list[str | None] = [None]
        candidates += [
            scheme.name
            for scheme in map(SCHEMES.__getitem__, autoquant.CANDIDATES)
            if (is_calibrated or not scheme.is_static)
            and (scheme.allows_sparsity or not request.sparse)
            and (scheme.covers_convolutions or not is_convolution)
        ]
        choices = [(scheme, request.sparse, False) for scheme in candidates]
        if (device := self._signature.device) != devices.CPU:
            seconds = _time_on_gpu(self._quantizer.variants(family, choices), device)
        else:
            threads = _core.threads_beside_pytorch(torch.get_num_threads())
            allows_bfloat16 = "bfloat16" in self._options.enabled_precisions
            seconds = self._quantizer.time(family, choices, threads, allows_bfloat16)
        return dict(zip(candidates, seconds, strict=True))


def _time_on_gpu(graphs: Sequence[_core.Graph], device: torch.device) -> list[float]:
    """The times are kept on disk, so that the same choices are made the next time."""
    key = f"schemes {timing.setting(device)} {list(map(str, graphs))}"
    if (text := _core.recall(key)) is None:
        with torch.cuda.device(device), cuda.plainly():
            calls = [
                functools.partial(
                    programs.load_alone(graph, device), *timing.made_up_inputs(graph, device)
                )
                for graph in graphs
            ]
            text = json.dumps(list(map(sum, timing.time_steps(calls, device)))).encode()
        _core.remember(key, text)
    seconds: list[float] = json.loads(text)
    return seconds


def _sample(tensors: Sequence[Tensor]) -> str:
    """Tells one model's weights from another's, in any process."""
    firsts = [tensor[(0,) * (tensor.dim() - 1)].tolist() for tensor in tensors]
    return hashlib.sha256(repr(firsts).encode()).hexdigest()
