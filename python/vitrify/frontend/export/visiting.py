"""Lets a model on a GPU be exported, which traces and checks it on the CPU."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from vitrify import _torch
from vitrify.frontend.export.snapshots import Snapshot
from vitrify.runtime.program import Program


def export_from_anywhere(
    export: Callable[[Mapping[str, Any]], Program], subjects: object, options: Mapping[str, Any]
) -> Program:
    """If `subjects` can reach tensors on a GPU, the program is for that GPU, and is put there."""
    reached = (x for x in Snapshot(subjects).reached if isinstance(x, Tensor))
    inner = {id(part): part for x in reached for part in (x, *_torch.inner_tensors(x))}
    tensors = [x for x in inner.values() if _torch.is_plain(x) and x.is_cuda]
    if not tensors:
        return export(options)
    device = max(tensors, key=Tensor.numel).device
    with _on_the_cpu(tensors):
        program = export({"gpu": "vitrify", **options})
    return program.to(device)


@contextlib.contextmanager
def _on_the_cpu(tensors: list[Tensor]) -> Iterator[None]:
    """Each tensor shows a copy for a while, and then its own memory again. Views stay views."""
    storages = {id(x.untyped_storage()): x.untyped_storage() for x in tensors}
    copies = {key: storage.cpu() for key, storage in storages.items()}
    originals = []
    try:
        for tensor in tensors:
            with torch.inference_mode(tensor.is_inference()):
                layout = tensor.storage_offset(), tensor.shape, tensor.stride()
                copy = torch.empty(0, dtype=tensor.dtype, device="cpu")
                originals.append(tensor.data)
                tensor.data = copy.set_(copies[id(tensor.untyped_storage())], *layout)
        yield
    finally:
        for tensor, original in zip(tensors, originals, strict=False):
            tensor.data = original
