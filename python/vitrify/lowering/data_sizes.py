"""Rewrites each operation whose result has a size that depends on data, in three steps.

The first counts, `item` reads that count, and the last fills a result of that size.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx import Node

from vitrify import _torch
from vitrify.lowering import detection, nodes, splicing
from vitrify.lowering.numerics.iteration import repeat

_aten = torch.ops.aten


class Measure(Protocol):
    def __call__(self, count: Tensor, *kept: Tensor, axis: int = 0) -> Sequence[Any]:
        """Gives the count as the size of the first result's `axis`, and then `kept`."""


def positions_of(flags: Tensor, count: Any, fill: int = 0) -> Tensor:
    """Where the first `count` true elements of a vector lie."""
    ranks = (flags.cumsum(0) - 1).where(flags, count).clamp(max=count)
    places = torch.arange(flags.shape[0], device=flags.device)
    return places.new_full((count + 1,), fill).scatter(0, ranks, places).narrow(0, 0, count)


def coordinates(places: Tensor, shape: Sequence[Any]) -> list[Tensor]:
    """Of row-major positions."""
    found = []
    for size in reversed(shape[1:]):
        found.append(places % torch.sym_max(size, 1))
        places = places // torch.sym_max(size, 1)
    return [places, *reversed(found)][: len(shape)]


def _true_places(measure: Measure, mask: Tensor, axis: int = 0) -> Tensor:
    flags = (mask != 0).flatten()
    count, flags = measure(flags.sum(), flags, axis=axis)
    return positions_of(flags, count)


def _as_rows(places: Tensor, shape: Sequence[Any]) -> Tensor:
    return torch.stack(coordinates(places, shape), 1) if shape else places[:, None][:, :0]


def _nonzero(measure: Measure, x: Tensor) -> Tensor:
    return _as_rows(_true_places(measure, x), x.shape)


def nonzero_static(x: Tensor, *, size: Any, fill_value: int = -1) -> Tensor:
    places = positions_of((x != 0).flatten(), size, fill=-1)
    return _as_rows(places, x.shape).where(places[:, None] >= 0, fill_value)


def _masked_select(measure: Measure, x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten().index_select(0, _true_places(measure, mask))


def _index(measure: Measure, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    axis, mask = given[0]
    if len(given) > 1 or not mask.dim() or mask.dtype not in (torch.bool, torch.uint8):
        return NotImplemented
    return x.flatten(axis, axis + mask.dim() - 1).index_select(
        axis, _true_places(measure, mask, axis)
    )


def _repeat_interleave(measure: Measure, repeats: Tensor, output_size: Any = None) -> Any:
    if output_size is not None:
        return NotImplemented
    (count,) = measure(repeats.sum())
    return _aten.repeat_interleave.Tensor(repeats, output_size=count)


def _runs(measure: Measure, ordered: Tensor, order: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The runs of equal slices along the first axis, which are the input's slices in `order`.

    Gives a slice of each, the run of each of the input's slices, and the runs' lengths.
    """
    differs = (ordered != ordered.roll(1, 0))[..., None].flatten(1).any(1)
    starts = differs | (torch.arange(ordered.shape[0], device=order.device) == 0)
    count, ordered, order, starts = measure(starts.sum(), ordered, order, starts)
    firsts = positions_of(starts, count + 1, fill=-1)
    ends = firsts.where(firsts >= 0, ordered.shape[0]).narrow(0, 1, count)
    firsts = firsts.narrow(0, 0, count)
    inverse = torch.zeros_like(order).scatter(0, order, starts.cumsum(0) - 1)
    return ordered.index_select(0, firsts), inverse, ends - firsts


def _distinct_elements(
    measure: Measure, x: Tensor, sorts: bool, has_inverse: bool, has_counts: bool
) -> list[Tensor]:
    order = torch.arange(x.numel(), device=x.device)
    values, inverse, counts = _runs(
        measure, *(x.flatten().sort(stable=True) if sorts else (x.flatten(), order))
    )
    nothing = order.new_zeros(0)
    return [
        values,
        inverse.view(x.shape) if has_inverse else nothing,
        counts if has_counts else nothing,
    ]


def _distinct_slices(measure: Measure, x: Tensor, dim: int, sorts: bool) -> list[Tensor]:
    def sort_by(turn: Tensor, order: Tensor, rows: Tensor) -> Sequence[Tensor]:
        keys = rows.index_select(1, rows.shape[1] - 1 - turn.view(1))[:, 0]
        return [order[keys[order].sort(stable=True).indices]]

    slices, order = x.movedim(dim, 0), torch.arange(x.shape[dim], device=x.device)
    if sorts:
        rows = slices[..., None].flatten(1)
        (order,) = repeat(rows.shape[1], sort_by, [order], [rows])
    measure = functools.partial(measure, axis=dim)
    values, *rest = _runs(measure, slices.index_select(0, order), order)
    return [values.movedim(0, dim), *rest]


def _unique(
    measure: Measure, x: Tensor, _sorted: bool = True, inverse: bool = False, counts: bool = False
) -> list[Tensor]:
    return _distinct_elements(measure, x, True, inverse or counts, counts)


def _unique_consecutive(
    measure: Measure, x: Tensor, inverse: bool = False, counts: bool = False, dim: Any = None
) -> list[Tensor]:
    if dim is not None:
        return _distinct_slices(measure, x, dim, False)
    return _distinct_elements(measure, x, False, inverse, counts)


def _bincount(
    measure: Measure, x: Tensor, weights: Tensor | None = None, minlength: Any = 0
) -> Tensor:
    (count,) = measure(
        torch.cat([x.long() + 1, x.new_full((1,), minlength, dtype=torch.int64)]).amax()
    )
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return torch.scatter_add(weights.new_zeros(count), 0, x.long(), weights)


def _suppress(measure: Measure, boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    order = scores.sort(descending=True, stable=True).indices
    survives = detection.survivors(boxes.index_select(0, order), threshold)
    count, order, survives = measure(survives.sum(), order, survives)
    return torch.index_select(order, 0, positions_of(survives, count))


_RULES: dict[str, Callable[..., Any]] = {
    "aten.nonzero.default": _nonzero,
    "aten.masked_select.default": _masked_select,
    "aten.index.Tensor": _index,
    "aten.repeat_interleave.Tensor": _repeat_interleave,
    "aten._unique2.default": _unique,
    "aten.unique_dim.default": lambda measure, x, dim, *_: _distinct_slices(measure, x, dim, True),
    "aten.unique_consecutive.default": _unique_consecutive,
    "aten.bincount.default": _bincount,
    "torchvision.nms.default": _suppress,
}


class _Counted(Exception):
    """Ends the first of a rule's two traces."""


def applies_to(call: Node) -> bool:
    name = _torch.operation_name(call.target)
    if name == "aten.index.Tensor":
        masks = (
            nodes.traced(x).dtype in (torch.bool, torch.uint8) for x in call.all_input_nodes[1:]
        )
        return any(masks)
    return name in _RULES and call.kwargs.get("output_size") is None


def rewrite(call: Node) -> None:
    rule, axes = _RULES[_torch.operation_name(call.target)], []

    def stop(*values: Tensor, axis: int = 0) -> Any:
        axes.append(axis)
        raise _Counted(*values)

    def count(_: Any, *args: Any, **kwargs: Any) -> Sequence[Tensor]:
        try:
            rule(stop, *args, **kwargs)
        except _Counted as counted:
            return counted.args
        raise splicing.Declined

    def fill(measured: Sequence[Any], *args: Any, **kwargs: Any) -> Sequence[Tensor]:
        results = rule(lambda *_, axis=0: measured, *args, **kwargs)
        return [results] if isinstance(results, Tensor) else list(results)

    with contextlib.suppress(splicing.Declined):
        counter, *kept = splicing.insert(call, count)
        size = nodes.results(call)[0][0].shape[axes[0]]
        number = _read(call, counter, size)
        if isinstance(number, Node):
            results = splicing.insert(call, fill, [number, *kept])
        else:
            results = splicing.insert(
                call, lambda kept, *a, **k: fill([number, *kept], *a, **k), kept
            )
        splicing.replace_with_copies(call, results)


def _read(call: Node, counter: Node, size: Any) -> Any:
    """A node for `size`. If tracing has learnt that it is another size, that is checked."""
    if isinstance(size, int):
        number: Any = size
    else:
        number = splicing.add(call, _torch.READ_NUMBER, (counter,), size)
        earlier = [x for x in call.graph.nodes if x < number]
        known = nodes.symbols(list(map(nodes.traced, earlier)))
        if _torch.expression(size).is_Symbol and _torch.expression(size) not in known:
            return number
        call.graph.erase_node(number)
        number = splicing.add(call, torch.sym_int, (size,), size)
    flag = nodes.traced(counter).bool()
    agrees = splicing.add(call, _aten.eq.Scalar, (counter, number), flag)
    splicing.add(
        call,
        _aten._assert_async.msg,
        (agrees, "a size that depends on data is not the one that the model needs"),
        None,
    )
    return number
