"""What a call on a GPU must ask of PyTorch, by the quickest ways."""

import enum

import torch


class Tf32(enum.IntFlag):
    """Where the user lets float32 be rounded for the tensor cores."""

    MATMUL = 1
    CONVOLUTION = 2


def tf32() -> int:
    """The bits of `Tf32`."""
    precision = torch._C._get_fp32_precision_getter
    return (precision("cuda", "matmul") == "tf32") + 2 * (precision("cuda", "conv") == "tf32")


def current_stream(ordinal: int) -> int:
    return torch._C._cuda_getCurrentRawStream(ordinal)
