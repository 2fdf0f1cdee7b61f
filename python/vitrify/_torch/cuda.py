"""What a call on a GPU must ask of PyTorch, by the quickest ways."""

import contextlib
import enum
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes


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


def storage_at(address: int, size: int, device: torch.device) -> torch.UntypedStorage:
    """It does not own its memory."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    assert isinstance(storage, torch.UntypedStorage)
    return storage


def tensor_at(
    address: int,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
    device: torch.device,
) -> Tensor:
    """Nor does this."""
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = storage_at(address, (last + 1) * dtype.itemsize, device)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Runs operations as they are, whatever is tracing, watching or casting the caller's."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


@contextlib.contextmanager
def readable_tf32_flags() -> Iterator[None]:
    """`torch.export` reads cuDNN's older flag, which raises once the newer ones say otherwise."""
    get, put = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    before = {kind: get("cuda", kind) for kind in ("conv", "rnn")}

    def is_readable() -> bool:
        with contextlib.suppress(RuntimeError):
            return torch._C._get_cudnn_allow_tf32() in (True, False)
        return False

    if is_readable():
        yield
        return
    try:
        for precision in ("tf32", "ieee"):
            for kind in () if is_readable() else before:
                put("cuda", kind, precision)
        yield
    finally:
        for kind, precision in before.items():
            put("cuda", kind, precision)
