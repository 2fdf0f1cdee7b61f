"""The parts of a batch of matrices, at a position that a loop computes."""

from typing import Any

import torch
from torch import Tensor


def rows(a: Tensor) -> Tensor:
    """Each row's number, as a column."""
    return torch.arange(a.shape[-2], device=a.device)[:, None]


def columns(a: Tensor) -> Tensor:
    return torch.arange(a.shape[-1], device=a.device)


def row(a: Tensor, k: Tensor) -> Tensor:
    return a.index_select(-2, k.view(1))


def column(a: Tensor, k: Tensor) -> Tensor:
    return a.index_select(-1, k.view(1))


def rank_at_most(a: Tensor) -> Any:
    return torch.sym_min(a.shape[-2], a.shape[-1])


def diagonal(a: Tensor) -> Tensor:
    return a.diagonal(0, -2, -1)


def identity(like: Tensor, height: Any, width: Any) -> Tensor:
    """With the batch of `like`."""
    ones = torch.eye(height, width, dtype=like.dtype, device=like.device)
    return ones.expand(*like.shape[:-2], height, width)


def symmetric(a: Tensor) -> Tensor:
    """From its lower triangle."""
    return a.where(rows(a) >= columns(a), a.mT)


def with_one_batch(*matrices: Tensor) -> list[Tensor]:
    batch = torch.broadcast_shapes(*(a.shape[:-2] for a in matrices))
    return [a.expand(*batch, *a.shape[-2:]) for a in matrices]
