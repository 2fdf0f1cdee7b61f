"""Has export trace the size of a pooling with `ceil_mode` as one formula for all sizes.

PyTorch asks whether the last window would start in the padding, and traces only the answer.
"""

import functools
from typing import Any

import torch
from torch import _meta_registrations

from vitrify._torch import dynamo


@functools.cache
def install() -> None:
    usual: Any = _meta_registrations.pooling_output_shape_pad_lr

    def count_windows(
        size: Any, kernel: Any, before: Any, after: Any, stride: Any, dilation: Any, ceil_mode: bool
    ) -> Any:
        if not (ceil_mode and dynamo.is_exporting.get()):
            return usual(size, kernel, before, after, stride, dilation, ceil_mode)
        overhang = torch.sym_min(after - dilation * (kernel - 1) + stride - 1, 0)
        return (size + before - 1 + overhang) // stride + 1

    _meta_registrations.pooling_output_shape_pad_lr = count_windows
