"""Compares a model's answers on a data set with those that it gave in eager."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import vitrify
from vitrify.errors import CompilationError, OptionError, summarise
from vitrify.tools.accuracy.tasks import Kind, Task
from vitrify.tools.cli import UsageError
from vitrify.tools.cli.models import Example

SURE = 0.5
"""The probability from which a label counts as sure."""


class Answer(NamedTuple):
    """What is kept of one sample's rows. A language model's are too large to keep whole."""

    rows: Tensor | None = None
    labels: Tensor | None = None
    is_sure: Tensor | None = None
    losses: Tensor | None = None


def compare(
    task: Task, data: str, settings: Mapping[str, Mapping[str, Any]]
) -> dict[str, dict[str, float]]:
    """The figures of "eager", and then those under each named set of options."""
    if not (expected := [_answer(task, sample) for sample in task.samples(data)]):
        raise UsageError(f"{data} holds no samples")
    found = {"eager": _figures(expected, expected)}
    for name, options in settings.items():
        compiled = replace(task, model=vitrify.compile(task.model, **options))
        runs = vitrify.statistics().runs
        found[name] = _figures([_answer(compiled, each) for each in task.samples(data)], expected)
        vitrify.restore(compiled.model)
        if vitrify.statistics().runs == runs:
            raise UsageError("none of the model was compiled; vitrify explain says why")
    return found


def _answer(task: Task, sample: Example) -> Answer:
    try:
        kind, rows = task.answer(sample)
    except (CompilationError, OptionError):
        raise
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise UsageError(
            f"the model failed on a sample, which must hold its arguments alone: {summarise(error)}"
        ) from error
    if kind is Kind.VECTOR or rows.shape[1] == 1:
        return Answer(rows.clone())
    best, labels = rows.max(1)
    totals = rows.logsumexp(1)
    is_sure = (best - totals).exp() >= SURE
    labels[best.isnan()] = -1
    if kind is Kind.SCORES:
        return Answer(rows.clone(), labels, is_sure)
    ids = sample.args[0] if sample.args else sample.kwargs["input_ids"]
    mask = sample.kwargs.get("attention_mask")
    is_real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
    has_next = F.pad(is_real[..., 1:], (0, 1))[is_real]
    chosen = rows.gather(1, ids.roll(-1, -1)[is_real][:, None])[:, 0]
    return Answer(None, labels, is_sure, (totals - chosen)[has_next])


def _figures(actual: list[Answer], expected: list[Answer]) -> dict[str, float]:
    """By their names in the manual. Each kind of answer has its own."""
    pairs = list(zip(actual, expected, strict=True))
    count = sum(len(next(x for x in answer if x is not None)) for answer in expected)
    found: dict[str, float] = {"count": count}
    if losses := [(a.losses, e.losses) for a, e in pairs if a.losses is not None]:
        ours, theirs = (torch.cat(side).double().mean() for side in zip(*losses, strict=True))
        found |= {"perplexity": float(ours.exp()), "rise": float((ours - theirs).expm1())}
    if labels := [(a.labels == e.labels, e.is_sure) for a, e in pairs if a.labels is not None]:
        is_same, is_sure = map(torch.cat, zip(*labels, strict=True))
        found["same_label"] = float(is_same.double().mean())
        if is_sure.any():
            found["same_where_sure"] = float(is_same[is_sure].double().mean())
    rows = [(a.rows, e.rows) for a, e in pairs if a.rows is not None and e.rows is not None]
    if rows:
        found["least_cosine"] = float(torch.cat([F.cosine_similarity(*p) for p in rows]).min())
        signal = torch.stack([e.double().square().sum() for _, e in rows]).sum()
        noise = torch.stack([(a - e).double().square().sum() for a, e in rows]).sum()
        found["sqnr"] = float(10 * (signal / noise).log10())
    return found
