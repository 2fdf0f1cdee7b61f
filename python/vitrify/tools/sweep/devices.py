"""What a trial does differently on a GPU: moving a model there, waiting for it, and weighing it."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from vitrify.frontend.inplace import inplace, walk
from vitrify.tools.cli import UsageError
from vitrify.tools.cli.models import Example
from vitrify.tools.reports.study import map_leaves
from vitrify.tools.sweep import memory

_GROWTH = 3
"""Over what one trial has needed, the next may hold the weights, a folded copy and a packed one."""


class Cpu:
    name = "cpu"

    def place(self, example: Example) -> Example:
        return example

    def synchronize(self) -> None:
        # A function may have put its model on a GPU by itself.
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def keep_float32(self) -> None:
        """Has products round no operand to fewer bits."""

    def forget_peak(self) -> None:
        memory.forget_peak()

    def peak_bytes(self) -> int:
        return memory.peak()

    def has_room(self) -> bool:
        """Whether another trial is likely to fit beside this one."""
        return memory.available() >= _GROWTH * memory.peak()


class Gpu(Cpu):
    def __init__(self, name: str) -> None:
        if not torch.cuda.is_available():
            build = "" if torch.version.cuda else ", as this build of it has no CUDA"
            raise UsageError(f"--device {name} needs an NVIDIA GPU, and PyTorch finds none{build}")
        index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
        if index >= count:
            raise UsageError(f"there is no {name}: the last GPU is cuda:{count - 1}")
        torch.cuda.set_device(index)
        self._device = torch.device("cuda", index)
        self.name = f"{self._device} ({torch.cuda.get_device_name(index)})"

    def place(self, example: Example) -> Example:
        owner: Any = inplace.owner(example.model)
        if not (modules := walk.modules(owner)):
            raise UsageError(
                f"found no module to move to {self._device}; return a module or a pipeline"
            )
        # A pipeline's own method also moves what it keeps outside its modules.
        movers: list[nn.Module] = [owner] if hasattr(owner, "to") else list(modules.values())
        for each in movers:
            each.to(self._device)
        args, kwargs = map_leaves(
            (example.args, example.kwargs),
            lambda leaf: leaf.to(self._device) if isinstance(leaf, Tensor) else leaf,
        )
        return dataclasses.replace(example, args=args, kwargs=kwargs)

    def keep_float32(self) -> None:
        torch.backends.cudnn.conv.fp32_precision = "ieee"  # type: ignore[attr-defined]
        torch.backends.cudnn.rnn.fp32_precision = "ieee"  # type: ignore[attr-defined]

    def forget_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats()

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated()

    def has_room(self) -> bool:
        free, _ = torch.cuda.mem_get_info()
        return super().has_room() and free >= _GROWTH * torch.cuda.max_memory_reserved()


def find(name: str) -> Cpu:
    """Raises `UsageError`."""
    return Cpu() if name == "cpu" else Gpu(name)
