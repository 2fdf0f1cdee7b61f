"""The search of `autoquant`: the fastest assignment of schemes that is accurate enough.

Time adds up over layers, so each is timed alone. Error does not, so whole assignments are tried.
"""

import heapq
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from vitrify import _core

CANDIDATES = ("int8wo", "int8dq", "int8sq", "fp8wo", "fp6", "int4wo", "int4dq")
"""Smaller groups and fp8 activations only add work to one of these."""

LEAST_GAIN = 0.03
"""A smaller share of a layer's time, or of the model's, may be noise and is not worth an error."""

MOST_MIXTURES = 8
"""How many assignments are tried after the best single scheme. Each costs a compile."""

Plan: TypeAlias = tuple[str | None, ...]
"""A scheme for each unit. None leaves it unquantized."""

Timings: TypeAlias = Sequence[Mapping[str | None, float]]
"""For each unit, its seconds under each scheme that suits it, and under None."""


def recall_or_search(
    subject: str, timings: Timings, measure: Callable[[Plan], float], least: float
) -> tuple[Plan, float]:
    """Takes the plan that the cache on disk holds for `subject`, if it still measures up."""
    key = f"autoquant {least} {timings} {subject}"
    if (text := _core.recall(key)) is not None:
        plan = tuple(json.loads(text))
        if (measured := measure(plan)) >= least:
            return plan, measured
    plan, measured = search(timings, measure, least)
    _core.remember(key, json.dumps(plan).encode())
    return plan, measured


def search(timings: Timings, measure: Callable[[Plan], float], least: float) -> tuple[Plan, float]:
    """Gives a plan and its `measure`, which is at least `least`."""

    def fastest(allowed: Sequence[str]) -> Plan:
        return tuple(_fastest(times, allowed) for times in timings)

    def seconds(plan: Plan) -> float:
        return sum(times[scheme] for times, scheme in zip(timings, plan, strict=True))

    best, accuracy = fastest(()), math.inf
    plans = dict.fromkeys([fastest(CANDIDATES), *(fastest([scheme]) for scheme in CANDIDATES)])
    failures: dict[Plan, float] = {}
    for plan in sorted(plans, key=seconds):
        if seconds(plan) >= seconds(best):
            break
        if (measured := measure(plan)) >= least:
            best, accuracy = plan, measured
            break
        failures[plan] = measured

    worthwhile = LEAST_GAIN * seconds(best)
    goals = [plan for plan in failures if seconds(best) - seconds(plan) > worthwhile]
    if not goals:
        return best, accuracy

    # Moves units to the faster plan that came nearest, halving each set that costs too much.
    goal = max(goals, key=failures.__getitem__)
    gains = [times[old] - times[new] for times, old, new in zip(timings, best, goal, strict=True)]
    pending: list[tuple[float, list[int]]] = []

    def halve(units: list[int]) -> None:
        middle = len(units) // 2
        for half in (units[:middle], units[middle:]) if middle else ():
            if (gain := sum(gains[unit] for unit in half)) > worthwhile:
                heapq.heappush(pending, (-gain, half))

    halve([i for i, gain in enumerate(gains) if gain > LEAST_GAIN * timings[i][best[i]]])
    for _ in range(MOST_MIXTURES):
        if not pending:
            break
        _, units = heapq.heappop(pending)
        plan = tuple(goal[unit] if unit in units else old for unit, old in enumerate(best))
        if (measured := measure(plan)) >= least:
            best, accuracy = plan, measured
        else:
            halve(units)
    return best, accuracy


def _fastest(times: Mapping[str | None, float], allowed: Sequence[str]) -> str | None:
    faster = [s for s in allowed if times.get(s, math.inf) < (1 - LEAST_GAIN) * times[None]]
    return min(faster, key=times.__getitem__, default=None)


def sqnr(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The worst ratio of signal to noise among float tensors, in decibels.

    If there are none, the others must be equal.
    """
    pairs = list(zip(actual, expected, strict=True))
    if ratios := [_sqnr(*pair) for pair in pairs if pair[1].is_floating_point()]:
        return min(ratios)
    return math.inf if all(torch.equal(*pair) for pair in pairs) else -math.inf


def _sqnr(actual: Tensor, expected: Tensor) -> float:
    # Infinities and the lowest number are masks, whose size would drown the rest.
    counts = expected.abs() < torch.finfo(expected.dtype).max
    signal = expected.where(counts, 0).double()
    noise = float(torch.linalg.vector_norm(actual.where(counts, 0).double() - signal))
    if noise == 0:
        return math.inf
    ratio = float(torch.linalg.vector_norm(signal)) / noise
    return 20 * math.log10(ratio) if ratio > 0 else -math.inf
