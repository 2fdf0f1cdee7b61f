"""Traces a path again, into the pure graph of ATen operations that the backend would have got.

All paths are traced in one set of symbols, which are those that the user declared.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx import Node

from vitrify import _torch
from vitrify._torch import symbolic
from vitrify.frontend.export import draws, obstacles
from vitrify.frontend.export.obstacles import Obstacle
from vitrify.frontend.export.paths import Key, Path
from vitrify.frontend.export.stored import Stored
from vitrify.lowering import (
    control,
    effects,
    layouts,
    nodes,
    recurrent,
    rewriting,
    splicing,
    strides,
)
from vitrify.lowering.builder import ASSERTIONS
from vitrify.options import Options

_aten = torch.ops.aten


@dataclass(frozen=True)
class PurePath:
    source: Path
    module: fx.GraphModule
    inputs: Mapping[Key, Node]
    outputs: Sequence[Node]
    conditions: Sequence[Node]
    updates: Mapping[Key, Node]
    failure: Obstacle | None
    """The graph then holds what came before the failure, and gives nothing."""
    random: Node | None
    """The input from which it draws."""


def purify(
    path: Path,
    tracer: symbolic.Tracer,
    shapes: Sequence[Sequence[sympy.Expr]],
    stored: Stored,
    options: Options,
) -> PurePath:
    names = path.stored_names
    parts = stored.parts(names)
    placeholders = zip(path.feeds, path.module.graph.find_nodes(op="placeholder"), strict=True)
    traced = {feed: nodes.traced(node) for feed, node in placeholders if isinstance(feed, int)}

    def example(shape: Sequence[Any], like: Tensor) -> Tensor:
        return tracer.tensor(shape, layouts.memory_order(like), like.dtype)

    examples: dict[Key, Tensor] = {
        position: example(list(map(tracer.size, shape)), traced[position])
        for position, shape in enumerate(shapes)
    }
    examples |= {name: example(part.shape, part) for name, part in parts.items()}
    keys = list(examples)
    failures = [path.failure] if path.failure else []

    def run(*tensors: Tensor) -> tuple[list[Tensor], dict[int, Tensor]]:
        values: dict[Any, Tensor] = dict(zip(keys, tensors, strict=True))
        values |= {n: stored.from_parts(n, values) for n in stored.bases(names)}
        values |= {n: view.of(values[view.base]) for n, view in stored.views.items() if n in names}
        interpreter = _Retracer(path.module)
        try:
            outputs, conditions, assigned = path.run(interpreter, values)
        except Exception as error:
            failures.append(obstacles.for_failure(error, interpreter.location))
            return [], {}
        return [*outputs, *conditions], {keys.index(key): x for key, x in assigned.items()}

    module, updated = tracer.trace(run, list(examples.values()), _REPLACEMENTS)
    _assert_on_factors(module.graph)
    is_whole = path.result is not None and not failures
    _remove_dead_code(module, keeps_calls=not is_whole)
    inputs = dict(zip(keys, module.graph.find_nodes(op="placeholder"), strict=True))
    rewriting.rewrite(module.graph, options)
    random = None if path.questions else draws.supply(module.graph)
    results: Any = module.graph.output_node().args[0] if is_whole else []
    outputs, conditions = len(path.outputs), len(path.outputs) + len(path.conditions)
    return PurePath(
        path,
        module,
        inputs,
        results[:outputs],
        results[outputs:conditions],
        dict(zip((keys[position] for position in updated), results[conditions:], strict=False)),
        next(iter(failures), None),
        random,
    )


def has_regions(call: Node) -> bool:
    """The core never finds two such calls equal."""
    return control.is_control(call) or recurrent.is_recurrent(call.target)


def _remove_dead_code(module: fx.GraphModule, keeps_calls: bool) -> None:
    def is_needed(node: Node) -> bool:
        if nodes.is_item(node):
            # So that paths which share a call can share all its results.
            return has_regions(nodes.producer(node))
        # A draw that nothing reads still moves the later ones on.
        is_kept = (
            _torch.operation_name(node.target) in ASSERTIONS
            or (keeps_calls and nodes.is_call(node))
            or effects.is_random(node)
        )
        return is_kept or node.op in ("placeholder", "output")

    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            part.graph.eliminate_dead_code(is_needed)


class _Retracer(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._latest: Node | None = None

    @property
    def location(self) -> str:
        return obstacles.location(self._latest) if self._latest else ""

    def run_node(self, node: Node) -> Any:
        self._latest = node
        if nodes.is_ignored(node):
            return None
        value = super().run_node(node)
        if isinstance(value, fx.GraphModule):
            return lambda *operands: _Retracer(value).run(*operands)
        return value

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        # The two traces may give a tensor different strides, to which the core is blind.
        return (_aten.reshape.default if target is _aten.view.default else target)(*args, **kwargs)


def _as_indices(x: Tensor, dim: int, index: object) -> list[Tensor | None] | None:
    """PyTorch reads an index of rank 0, as in `cache[self.position]`, into a Python number."""
    if not (isinstance(index, torch.SymInt) and _torch.is_from_data(index)):
        return None
    return [*[None] * (dim % x.dim()), torch.scalar_tensor(index, dtype=torch.int64).view(1)]


def _select(x: Tensor, dim: int, index: object) -> Any:
    indices = _as_indices(x, dim, index)
    return NotImplemented if indices is None else _aten.index(x, indices).squeeze(dim)


def _select_scatter(x: Tensor, source: Tensor, dim: int, index: object) -> Any:
    indices = _as_indices(x, dim, index)
    return NotImplemented if indices is None else _aten.index_put(x, indices, source.unsqueeze(dim))


def _assert_on_factors(graph: fx.Graph) -> None:
    """PyTorch orders its checks of LAPACK's `info` by a token. A program's assertions need none."""

    def check(_extra: Any, _token: Any, _operation: Any, info: Tensor, name: str, **_: Any) -> Any:
        problem = f"{name}: a matrix is singular, or not positive-definite"
        torch.ops.aten._assert_async.msg((info == 0).all(), problem)
        return []

    for call in reversed(graph.nodes):
        if call.args[1:2] == (_aten._linalg_check_errors.default,):
            splicing.insert(call, check)
            token = nodes.first_operand(call)
            for unread in [*call.users, call]:
                graph.erase_node(unread)
            if token.op == "placeholder":
                graph.erase_node(token)


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    **strides.CORRECTIONS,
    _aten.select.int: _select,
    _aten.select_scatter.default: _select_scatter,
}
