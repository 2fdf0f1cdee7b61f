"""torchvision's operations for detectors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vitrify._torch.aot import loop


def survivors(boxes: Tensor, threshold: float) -> Tensor:
    """Non-maximum suppression of boxes in the order of their scores: a flag for each that stays."""
    # One more box follows the last, for the search to end at.
    sides = functional.pad(boxes, (0, 0, 0, 1)).T.contiguous()
    places = torch.arange(sides.shape[1], device=boxes.device)

    def suppress(
        best: Tensor, alive: Tensor, sides: Tensor, places: Tensor
    ) -> tuple[Tensor, Tensor]:
        own = sides.index_select(1, best.view(1))
        width, height = (
            (sides[i + 2].minimum(own[i + 2]) - sides[i].maximum(own[i])).clamp(min=0)
            for i in (0, 1)
        )
        areas = [(x[2] - x[0]) * (x[3] - x[1]) for x in (own, sides)]
        overlap = width * height / (areas[0] + areas[1] - width * height)
        alive = alive & ~((overlap.double() > threshold) & (places > best))
        return places.where(alive & (places > best), places.shape[0] - 1).amin(), alive

    def goes_on(best: Tensor, _alive: Tensor, _sides: Tensor, places: Tensor) -> Tensor:
        return best < places.shape[0] - 1

    start = places.new_zeros(()), torch.ones_like(places, dtype=torch.bool)
    _, alive = loop(goes_on, suppress, start, (sides, places))
    return alive.narrow(0, 0, boxes.shape[0])


def _neighbours(places: Tensor, size: Any) -> tuple[Tensor, Tensor]:
    """The two pixels around each place and their weights, along a new last axis."""
    inside = places.nan_to_num(0).clamp(0, size - 1)
    low = inside.floor()
    pixels = torch.stack([low, (low + 1).clamp(max=size - 1)], -1).long()
    weights = torch.stack([1 - (inside - low), inside - low], -1)
    return pixels, weights.where(((places >= -1) & (places <= size))[..., None], 0)


def _sample(images: Tensor, which: Tensor, ys: Tensor, xs: Tensor) -> Tensor:
    """Sums the samples at `ys` [boxes, rows, samples] by `xs` of channels-last images."""
    (rows, down), (columns, across) = (
        [part.flatten(2) for part in _neighbours(places, images.shape[axis])]
        for places, axis in ((ys, 1), (xs, 2))
    )
    pixels = images[
        which[:, None, None, None, None], rows[:, :, None, :, None], columns[:, None, :, None]
    ]
    return (pixels * down[:, :, None, :, None, None] * across[:, None, :, None, :, None]).sum(
        (3, 4)
    )


def _roi_align(
    x: Tensor, boxes: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool
) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    images, which = x.permute(0, 2, 3, 1).contiguous().to(dtype), boxes[:, 0].long()
    corners = boxes[:, 1:].to(dtype) * scale - (0.5 if aligned else 0)
    lengths = corners[:, 2:] - corners[:, :2]
    lengths = lengths if aligned else lengths.clamp(min=1)
    bins = torch.stack([lengths[:, 0] / width, lengths[:, 1] / height], 1)

    def places(corners: Tensor, bins: Tensor, axis: int, fractions: Tensor) -> Tensor:
        steps = torch.arange((width, height)[axis], device=x.device)[:, None]
        own = bins[:, axis, None, None]
        return corners[:, axis, None, None] + steps * own + fractions * own

    if ratio > 0:
        fractions = (torch.arange(ratio, device=x.device, dtype=dtype) + 0.5) / ratio
        sums = _sample(images, which, *(places(corners, bins, axis, fractions) for axis in (1, 0)))
        return (sums / ratio**2).permute(0, 3, 1, 2).to(x.dtype)

    # Each box has as many samples as its bins have pixels, so they are taken one at a time.
    grids = bins.ceil().nan_to_num(0, 0, 0).clamp(min=0).long()
    counts = grids.prod(1)

    def add(turn: Tensor, sums: Tensor, *fixed: Tensor) -> tuple[Tensor, Tensor]:
        images, which, corners, bins, grids, _ = fixed
        sides = grids.clamp(min=1)[:, :, None, None]
        ys = places(corners, bins, 1, (turn // sides[:, 0] + 0.5) / sides[:, 1])
        xs = places(corners, bins, 0, (turn % sides[:, 0] + 0.5) / sides[:, 0])
        is_due = (turn < grids.prod(1))[:, None, None, None]
        return turn + 1, sums + _sample(images, which, ys, xs).where(is_due, 0)

    start = counts.new_zeros(()), images.new_zeros(boxes.shape[0], height, width, x.shape[1])
    fixed = images, which, corners, bins, grids, functional.pad(counts, (0, 1)).amax()
    _, sums = loop(lambda turn, *rest: turn < rest[-1], add, start, fixed)
    return (sums / counts.clamp(min=1)[:, None, None, None]).permute(0, 3, 1, 2).to(x.dtype)


def _deform_conv2d(
    x: Tensor, weight: Tensor, offsets: Tensor, mask: Tensor, bias: Tensor, *settings: Any
) -> Tensor:
    strides, padding, dilations = settings[0:2], settings[2:4], settings[4:6]
    groups, offset_groups, has_mask = settings[6:]
    batch, taps, sizes = x.shape[0], weight.shape[2:], offsets.shape[2:]
    dtype = torch.promote_types(x.dtype, torch.float32)

    def count(size: Any, axis: int) -> Tensor:
        """Along one of the axes of [batch, rows, columns, tap rows, tap columns, offset groups]."""
        return torch.arange(size, device=x.device).view(-1, *[1] * (5 - axis))

    moves = (
        offsets.view(batch, offset_groups, *taps, 2, *sizes).permute(4, 0, 5, 6, 2, 3, 1).to(dtype)
    )
    places = [
        count(sizes[i], 1 + i) * strides[i]
        - padding[i]
        + count(taps[i], 3 + i) * dilations[i]
        + moves[i]
        for i in (0, 1)
    ]
    scales: Any = (
        mask.view(batch, offset_groups, *taps, *sizes).permute(0, 4, 5, 2, 3, 1) if has_mask else 1
    )
    images = x.unflatten(1, (offset_groups, -1)).permute(0, 3, 4, 1, 2).contiguous()
    columns: Any = 0
    for corner in ((0, 0), (0, 1), (1, 0), (1, 1)):
        pixels = [place.floor() + step for place, step in zip(places, corner, strict=True)]
        inside = [
            pixel.nan_to_num(0).clamp(0, x.shape[2 + i] - 1) for i, pixel in enumerate(pixels)
        ]
        share = (1 - (places[0] - pixels[0]).abs()) * (1 - (places[1] - pixels[1]).abs()) * scales
        values = images[
            count(batch, 0), inside[0].long(), inside[1].long(), count(offset_groups, 5)
        ]
        is_inside = (inside[0] == pixels[0]) & (inside[1] == pixels[1])
        columns = columns + (values * share[..., None]).where(is_inside[..., None], 0)
    # By group, then tap, then channel, as the filters are laid out next.
    columns = columns.flatten(5).unflatten(5, (groups, -1)).movedim(5, 3).flatten(3).to(x.dtype)
    filters = weight.permute(0, 2, 3, 1).flatten(1)[:, :, None, None]
    return functional.conv2d(columns.permute(0, 3, 1, 2), filters, bias, groups=groups)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "torchvision.roi_align": _roi_align,
    "torchvision.deform_conv2d": _deform_conv2d,
}
