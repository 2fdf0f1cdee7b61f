"""torchvision's R-CNNs: from a picture to its final boxes."""

import contextlib
import types
from collections.abc import Iterator, Sequence, Sized
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torchvision import ops
from torchvision.ops import boxes as box_operations
from torchvision.ops import poolers

import vitrify
from vitrify.errors import CompilationError

_FAR_APART = 2**20
"""Farther than any picture is wide, in pixels."""

_MANY_BOXES = 1000


def export(model: Any, picture: Any, **options: Any) -> vitrify.Program:
    """`picture` is float32[3, height, width], from 0 to 1. The program takes that size."""
    if not isinstance(picture, Tensor) or picture.dim() != 3:
        raise TypeError(
            "a detector needs a picture of 3 x height x width: export_application(model, picture)"
        )
    if model.roi_heads.has_mask() or model.roi_heads.has_keypoint():
        raise CompilationError(
            "a program gives an R-CNN's boxes, and not its masks or keypoints. To ship the "
            "boxes, set model.roi_heads.mask_head and model.roi_heads.keypoint_head to None."
        )
    with torch.no_grad():
        model([picture])  # Its pooler and its anchors settle in the first call.
    with _for_any_number_of_boxes(model):
        program = vitrify.export(types.MethodType(_detect, model), (picture,), **options)
    return vitrify.combine({"detect": program})


def _detect(model: Any, picture: Tensor) -> dict[str, Tensor]:
    return dict(model([picture])[0])


@contextlib.contextmanager
def _for_any_number_of_boxes(model: Any) -> Iterator[None]:
    """In three places torchvision's Python asks how many there are, which a trace cannot say."""
    with (
        mock.patch.object(box_operations, "batched_nms", _suppress_by_class),
        mock.patch.object(type(model.roi_heads.box_coder), "decode", _decode),
        mock.patch.object(poolers, "len", _length, create=True),
    ):
        yield


def _suppress_by_class(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    apart = boxes.double() + (classes * _FAR_APART)[:, None]
    kept: Tensor = ops.nms(apart, scores.double(), threshold)
    # For many boxes torchvision sorts those that stay once more, which reorders equal scores.
    places = kept.sort().values
    sorted_again = places[scores[places].sort(descending=True).indices]
    return sorted_again.where(torch.full((), boxes.shape[0]) > _MANY_BOXES, kept)


def _decode(coder: Any, codes: Tensor, boxes: Sequence[Tensor]) -> Tensor:
    decoded: Tensor = coder.decode_single(codes, torch.cat(list(boxes)))
    return torch.unflatten(decoded, 1, (decoded.shape[1] // 4, 4))


def _length(value: Sized) -> Any:
    return value.shape[0] if isinstance(value, Tensor) else len(value)
