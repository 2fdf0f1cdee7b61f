"""The grouped product of a mixture of experts, which reads only the chosen experts' weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_MOST_ROWS = 48
"""In a block: enough for reading an expert's weights to hide behind the arithmetic."""


def _grouped_product(
    x: Tensor, weights: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """The rows come sorted by expert, and `offs` says where each one's end.

    They are dealt into blocks of one expert each. Those that are half a share long waste at most
    half as many rows again.
    """
    if (
        offs is None
        or bias is not None
        or (x.dim(), weights.dim()) != (2, 3)
        or out_dtype not in (None, x.dtype)
    ):
        return NotImplemented
    count, experts = x.shape[0], weights.shape[0]
    height: Any = torch.sym_min(count // (2 * experts) + 1, _MOST_ROWS)
    blocks = torch.arange(torch.sym_min(count, count // height + experts), device=x.device)
    ends = offs.long()
    starts = torch.cat([ends.new_zeros(1), ends[:-1]])
    sizes = (ends - starts + height - 1) // height
    last_blocks = sizes.cumsum(0)
    first_blocks = last_blocks - sizes

    # A block that is left over repeats the last expert that has any rows.
    expert = (last_blocks <= blocks.minimum(last_blocks[-1] - 1)[:, None]).sum(1)
    tops = starts[expert] + (blocks - first_blocks[expert]) * height
    rows = (tops[:, None] + torch.arange(height, device=x.device)).clamp(0, count - 1)
    products = torch.bmm(x[rows], weights.index_select(0, expert))

    rows = torch.arange(count, device=x.device)
    expert = (ends <= rows[:, None]).sum(1).clamp(max=experts - 1)
    is_routed = rows < ends[-1]
    within = (rows - starts[expert]).where(is_routed, 0)
    block = (first_blocks[expert] + within // height).where(is_routed, 0)
    return products[block, within % height].where(is_routed[:, None], 0)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "aten._grouped_mm": _grouped_product,
    "transformers.grouped_mm_fallback": _grouped_product,
}
