"""Keeps recurrent layers whole through capture, as the operations `vitrify.lstm` and so on.

PyTorch would unroll them, which takes thousands of nodes and a graph for each sequence length.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from vitrify import _torch
from vitrify._torch import dynamo

_CELLS = ("lstm", "gru", "rnn_tanh", "rnn_relu")

_SCHEMA = (
    "(Tensor input, Tensor[] state, Tensor[] weights, bool has_biases, int layers, "
    "bool bidirectional) -> Tensor[]"
)
"""Time is the first axis. The results are the last layer's outputs, then the final state."""


def _run(
    cell: str,
    x: Tensor,
    state: list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    bidirectional: bool,
) -> list[Tensor]:
    start = state if cell == "lstm" else state[0]
    settings = {"dropout": 0.0, "train": False, "batch_first": False}
    results = getattr(torch, cell)(
        x, start, weights, has_biases, layers, bidirectional=bidirectional, **settings
    )
    return [result.contiguous() for result in results]


def _describe(
    x: Tensor, state: list[Tensor], _weights: Any, _biases: bool, _layers: int, bidirectional: bool
) -> list[Tensor]:
    width = state[0].size(2) * (2 if bidirectional else 1)
    return [x.new_empty(*x.shape[:2], width), *(part.new_empty(part.shape) for part in state)]


def _capture(
    operation: Any,
    x: Tensor,
    state: Tensor | list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    if (
        (train and dropout)
        or not (x.is_cpu or x.is_cuda)
        or torch.is_autocast_enabled(x.device.type)
    ):
        return NotImplemented
    state = [state] if isinstance(state, Tensor) else state
    x = x.transpose(0, 1) if batch_first else x
    outputs, *final = operation(x, state, weights, has_biases, layers, bidirectional)
    return outputs.transpose(0, 1) if batch_first else outputs, *final


def is_recurrent(target: object) -> bool:
    return _torch.operation_name(target) in (f"vitrify.{cell}.default" for cell in _CELLS)


@functools.cache
def keep_whole() -> None:
    for cell in _CELLS:
        operation = torch.library.custom_op(
            f"vitrify::{cell}", functools.partial(_run, cell), mutates_args=(), schema=_SCHEMA
        )
        operation.register_fake(_describe)
        composite = getattr(torch.ops.aten, cell).input
        dynamo.override_while_tracing(composite, functools.partial(_capture, operation))
