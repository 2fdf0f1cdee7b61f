"""GPTQ (Frantar et al., 2022): each channel's rounding error is made up for by those after it.

The scales and offsets stay those of plain rounding, so the result is only a change of codes.
"""

import torch
from torch import Tensor

from vitrify.calibration import Moments

HIGHEST_CODE = 15
BLOCK = 128
"""Channels whose errors are passed on to the later ones in one matmul."""
DAMPING = 0.01
"""The share of their mean that is added to the channels' second moments, as in the paper."""
SHRINKAGE = 0.5
"""Each channel's own moment grows by this times the channels over the rows, so correlations that
few rows show count for little. On SmolLM2, 0.1 did best with 300 tokens, and 1 with 8,192."""


def adjustments(
    moments: Moments, codes: Tensor, errors: Tensor, scales: Tensor, mask: Tensor
) -> Tensor | None:
    """What to add to `codes`, unless the weights or the moments are of no use.

    The tensors are those of `Quantizer.describe_rounding`.
    """
    hessian = moments.products * mask * mask[:, None]
    own = hessian.diagonal()
    if not (own.any() and hessian.isfinite().all() and errors.isfinite().all()):
        return None
    hessian /= own.max()
    order = own.argsort(descending=True, stable=True)  # Those that matter most get most help.
    own += own * (SHRINKAGE * len(own) / moments.rows) + DAMPING * own.mean()
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian[order][:, order].double()))
    factor = torch.linalg.cholesky(inverse, upper=True)
    shares = (factor / factor.diagonal()[:, None]).float()

    scales = scales[order]
    weights = (codes + errors)[order] * scales
    chosen = torch.empty_like(weights)
    for start in range(0, len(weights), BLOCK):
        end = min(start + BLOCK, len(weights))
        for i in range(start, end):
            weights[i] -= shares[start:i, i] @ weights[start:i]
            chosen[i] = (weights[i] / scales[i]).round_().clamp_(0, HIGHEST_CODE)
            weights[i] -= chosen[i] * scales[i]  # From here on, the row holds its error.
        weights[end:].addmm_(shares[start:end, end:].T, weights[start:end], alpha=-1)
    return (chosen[order.argsort()] - codes).to(torch.int8)
