"""The rewrites of a traced graph that come before it is lowered."""

from typing import Any

from torch import fx

from vitrify import _torch
from vitrify.lowering import complex_numbers, data_sizes, decompositions, nodes
from vitrify.options import Options


def rewrite(graph: fx.Graph, options: Options) -> None:
    """Leaves no complex number, and only `item` to find a size from data, as far as it can."""
    has_complex = False
    for call in list(filter(nodes.is_call, graph.nodes)):
        if not _is_ours_to_rewrite(call.target, options):
            continue
        if complex_numbers.involves(call):
            has_complex = True
            complex_numbers.rewrite(call)
        elif options.require_full_compilation and data_sizes.applies_to(call):
            # Otherwise PyTorch's kernels serve, which are faster and end a segment no sooner.
            data_sizes.rewrite(call)
    if has_complex:
        complex_numbers.cancel_views(graph)


def _is_ours_to_rewrite(operation: Any, options: Options) -> bool:
    return (
        _torch.is_operation(operation)
        and not options.leaves_to_torch(_torch.operation_name(operation))
        and decompositions.registered(operation) is None
        and not decompositions.is_kept_for_speed(operation, options)
    )
