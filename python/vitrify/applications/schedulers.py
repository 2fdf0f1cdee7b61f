"""Turns one of diffusers' schedulers into a table.

Unless it clips, all that a scheduler gives is a weighted sum of the noises that were drawn and of
the denoiser's outputs so far. Running it once on unit vectors shows the weights, whatever its kind.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vitrify.errors import CompilationError

_MOST_CALLS_IN_A_STEP = 4
"""Of the denoiser, and of draws: PNDM's first steps take four calls each."""

_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Table:
    """Its *terms* are the first noise, each later one, and then each output of the denoiser."""

    timesteps: Tensor
    noises: int
    weights: Tensor
    """A row of the terms' weights for each input of the denoiser, and a last for the result."""


class _Drawing(TorchFunctionMode):
    def __init__(self, noises: Iterator[Tensor]) -> None:
        super().__init__()
        self._noises, self.count = noises, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is not torch.randn:
            return func(*args, **(kwargs or {}))
        self.count += 1
        return next(self._noises)


def _run(
    scheduler: Any, steps: int, noises: Tensor, outputs: Tensor, predicts_at_once: bool
) -> tuple[Tensor, Tensor, int]:
    """Gives the timesteps, the denoiser's inputs and the result as rows, and how often it drew."""
    scheduler = copy.deepcopy(scheduler)
    scheduler.set_timesteps(steps)
    takes_eta = "eta" in inspect.signature(scheduler.step).parameters
    drawn = iter(noises[:, None, None, None])
    latents, rows = next(drawn) * scheduler.init_noise_sigma, []
    with _Drawing(drawn) as drawing:
        for timestep, output in zip(
            scheduler.timesteps, outputs[:, None, None, None], strict=False
        ):
            rows.append(scheduler.scale_model_input(latents, timestep))
            results = scheduler.step(
                output, timestep, latents, return_dict=False, **({"eta": 0.0} if takes_eta else {})
            )
            latents = results[1 if predicts_at_once else 0]
    return scheduler.timesteps, torch.stack([*rows, latents]).flatten(1), 1 + drawing.count


def tabulate(scheduler: Any, steps: int, predicts_at_once: bool = False) -> Table:
    """If it `predicts_at_once`, a step gives its guess at the last, as PixArt's only one does."""
    generator = torch.Generator().manual_seed(0)
    room = _MOST_CALLS_IN_A_STEP * steps + 1
    terms = torch.randn(2, room, 8, generator=generator) * 4
    timesteps, expected, noises = _run(scheduler, steps, terms[0], terms[1], predicts_at_once)
    units = torch.eye(noises + len(timesteps))
    _, weights, _ = _run(scheduler, steps, units[:noises], units[noises:], predicts_at_once)
    actual = weights @ torch.cat([terms[0, :noises], terms[1, : len(timesteps)]])
    if not ((actual - expected).norm(dim=1) <= _TOLERANCE * expected.norm(dim=1)).all():
        raise CompilationError(
            f"this {type(scheduler).__name__} does more than to add up noises and the denoiser's "
            "outputs, which is all that a program's scheduler can. Turn off its clip_sample and "
            "thresholding, or choose another, such as EulerDiscreteScheduler."
        )
    return Table(timesteps, noises, weights)
