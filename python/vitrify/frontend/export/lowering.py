"""Lowers every path into one of the core's graphs, and joins them with branches.

The core numbers nodes by value, so the work that paths have in common becomes the same values. A
branch takes those as its operands, and holds only the rest.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from vitrify import _core, _torch
from vitrify._core import Extent, Unsupported, Value
from vitrify.frontend.export import obstacles, paths
from vitrify.frontend.export.building import PathBuilder
from vitrify.frontend.export.dialect import PurePath
from vitrify.frontend.export.obstacles import Obstacle, refusal
from vitrify.frontend.export.paths import Key
from vitrify.frontend.export.ranges import Domain, Requirement
from vitrify.frontend.export.stored import Stored
from vitrify.lowering import nodes
from vitrify.lowering.support import Support
from vitrify.options import Options


@dataclass(frozen=True)
class Lowered:
    graph: _core.Graph
    inputs: Sequence[Key]
    """What each of the graph's inputs is."""
    tensors: Mapping[str, Tensor]
    """Those that are stored."""
    updates: Sequence[Key]
    """What the outputs after the model's own overwrite."""
    measured: Sequence[str] = ()
    """The names of the symbols after the domain's. The last outputs give their values."""
    random: int | None = None
    """The key of the input that takes random words."""


@dataclass(frozen=True)
class _Route:
    """A path's values. The results are its outputs, and then the updates of all the paths."""

    number: int
    answers: Sequence[bool]
    conditions: Sequence[Value]
    results: Sequence[Value]
    computed: Sequence[Value]


class Lowering:
    def __init__(
        self,
        pure: Sequence[PurePath],
        domain: Domain,
        among: torch.SymInt,
        stored: Stored,
        options: Options,
        later: Callable[[], Sequence[Requirement]],
    ) -> None:
        """`later` gives what has been asked of the sizes since, as by a decomposition."""
        self._later = later
        self._paths, self._domain, self._among = pure, domain, among
        self._stored, self._options = stored, options
        self._support = Support(options)
        self._depths = dict(pair for path in pure for pair in paths.steerable_branches(path.module))
        self._updates = list(dict.fromkeys(key for path in pure for key in path.updates))
        self._traced = {k: nodes.traced(node) for path in pure for k, node in path.inputs.items()}

    @property
    def depth(self) -> int:
        """How deep the branches nest that can be steered."""
        return max(self._depths.values(), default=-1) + 1

    def lower(self, earlier: Sequence[Obstacle] = (), is_steered: bool = False) -> Lowered:
        """Raises `CompilationError` with the obstacles in `earlier`, and all that it meets.

        A steered graph ignores its conditions, and takes one more input from the call: a vector of
        the number of a path, and then a side for each depth.
        """
        has_one_path = len(self._paths) == 1
        builder = PathBuilder(self._options, self._support, self._domain, self._among, has_one_path)
        builder.obstacles += earlier
        positions = [key for key in self._traced if isinstance(key, int)]
        keys: list[Key] = [*positions, *(key for key in self._traced if isinstance(key, str))]
        values = self._add_inputs(builder, keys)
        if is_steered:
            builder.steer(self._depths, self.depth)
            keys.append(len(positions))
        random = None
        if (words := self._paths[0].random) is not None:
            keys.append(random := len(positions) + 1)
            try:
                builder.add_input(words)
            except Unsupported:
                problem = "the model draws a number of random numbers that depends on data"
                raise refusal(Obstacle(problem, "Draw for the largest size, and slice.")) from None
        for path in self._paths:
            builder.add_path(path, values)
        self._require_sizes(builder)
        if found := [*builder.obstacles, *self._disagreements()]:
            raise refusal(*found)

        results = self._join(builder, [self._route(builder, p, values) for p in self._paths], 0)
        outputs = list(map(nodes.traced, self._paths[0].outputs))
        for value, traced in zip(results, outputs, strict=False):
            # PyTorch may have traced a size as 1 that the graph knows by its formula.
            output = builder.stored(value, traced)
            builder.graph.add_output(output, builder.graph.row_major_strides(output))
        for value, key in zip(results[len(outputs) :], self._updates, strict=True):
            builder.graph.add_update(builder.stored(value, self._traced[key]), keys.index(key))
        for size in builder.sizes.measured.values():
            builder.graph.add_output(size, [])
        measured = [f"count{number or ''}" for number in range(len(builder.sizes.measured))]
        while {sizes.name for sizes in self._domain.ranges.values()}.intersection(measured):
            measured = [f"{name}_" for name in measured]

        names = [name for path in self._paths for name in path.source.stored_names]
        tensors = self._stored.parts(names)
        for constant in builder.further_inputs:
            assert isinstance(constant, Node)
            keys.append(name := self._stored.unused_name(f"constant.{len(keys)}"))
            tensors[name] = nodes.attribute(constant)
        return Lowered(builder.graph, keys, tensors, self._updates, measured, random)

    def _add_inputs(self, builder: PathBuilder, keys: Sequence[Key]) -> dict[Key, Value]:
        values = {}
        for key in keys:
            try:
                is_weight = isinstance(key, str) and key not in self._updates
                values[key] = builder.add_tensor(self._traced[key], is_weight)
            except Unsupported as error:
                advice = "Give it a dtype that vitrify.Input takes."
                builder.obstacles.append(
                    Obstacle(f"a program cannot hold {key!r}: {error}", advice)
                )
        return values

    def _require_sizes(self, builder: PathBuilder) -> None:
        requirements = list(dict.fromkeys([*self._domain.requirements, *self._later()]))
        for condition, each in replace(self._domain, requirements=requirements).enforced().items():
            text = self._domain.describe(each.condition)
            try:
                slack = builder.sizes.slack(condition)
                builder.graph.require_less_equal(Extent(0), slack, f"the model, which needs {text}")
            except _core.Error:
                # An operation's condition on a size that is itself an obstacle would add nothing.
                if each.is_users or not builder.obstacles:
                    problem = f"the trace holds only if {text}, which a program cannot check"
                    advice = "Compare sizes as integers, or give them fixed values."
                    builder.obstacles.append(Obstacle(problem, advice, each.location))

    def _disagreements(self) -> list[Obstacle]:
        """Where paths give unlike results, or a buffer is given an unlike value."""
        found = []
        whole = [path for path in self._paths if path.source.result and not path.failure]
        for path in whole:
            first = whole[0]
            ours, theirs = (
                (p.source.result, [self._describe(nodes.traced(x)) for x in p.outputs])
                for p in (first, path)
            )
            if ours != theirs:
                pairs = zip(first.source.questions, path.source.questions, strict=False)
                kind = (
                    "nest differently" if ours[0] != theirs[0] else f"are {ours[1]} and {theirs[1]}"
                )
                found.append(
                    Obstacle(
                        f"the model's results on the two sides of this decision {kind}",
                        "Give both sides the same structure, constants, dtypes and shapes.",
                        next(one.location for one, other in pairs if one != other),
                    )
                )
            for key, node in path.updates.items():
                old, new = map(self._describe, (self._traced[key], nodes.traced(node)))
                if old != new:
                    found.append(
                        Obstacle(
                            f"the tensor {key!r} is {old}, and the model makes it {new}",
                            "Allocate it at its full size, and write into it with index_copy_.",
                            obstacles.location(node),
                        )
                    )
        return found

    def _describe(self, tensor: Tensor) -> str:
        sizes = (self._domain.describe(_torch.expression(size)) for size in tensor.shape)
        return f"{str(tensor.dtype).removeprefix('torch.')}[{', '.join(sizes)}]"

    def _route(self, builder: PathBuilder, path: PurePath, values: Mapping[Key, Value]) -> _Route:
        results = [builder.values[node] for node in path.outputs]
        results += [
            builder.values[path.updates[key]] if key in path.updates else values[key]
            for key in self._updates
        ]
        return _Route(
            next(number for number, each in enumerate(self._paths) if each is path),
            [question.answer for question in path.source.questions],
            [builder.values[node] for node in path.conditions],
            self._checked(builder, results, builder.assertions[path.module]),
            [builder.values[node] for node in path.module.graph.nodes if node in builder.values],
        )

    def _checked(
        self, builder: PathBuilder, results: Sequence[Value], assertions: Sequence[Value]
    ) -> list[Value]:
        """The outputs bear the assertions, which leaves the updates free to be made in place."""
        traced = list(map(nodes.traced, self._paths[0].outputs))
        traced = traced or [self._traced[key] for key in self._updates]
        checked = [builder.checked(*pair, assertions) for pair in zip(results, traced)]  # noqa: B905
        return [*checked, *results[len(checked) :]]

    def _join(self, builder: PathBuilder, routes: Sequence[_Route], depth: int) -> list[Value]:
        """The results of routes whose first `depth` answers are the same."""
        first = routes[0]
        if depth == len(first.answers):
            return list(first.results)
        yes, no = ([r for r in routes if r.answers[depth] is side] for side in (True, False))
        condition = first.conditions[depth]
        if not (yes and no):  # The model raises on the other side.
            holds = condition if yes else builder.negated(condition)
            results = self._join(builder, routes, depth + 1)
            return results if builder.is_steered else self._checked(builder, results, [holds])

        if builder.is_steered:
            condition = builder.takes_a_path_before(no[0].number)
        common = set.intersection(*(set(route.computed) for route in routes))
        then, otherwise = (self._join(builder, side, depth + 1) for side in (yes, no))
        unlike = [i for i, value in enumerate(then) if value != otherwise[i]]
        if unlike:
            operands = [value for value in dict.fromkeys(first.computed) if value in common]
            sides = [then[i] for i in unlike], [otherwise[i] for i in unlike]
            for i, value in zip(
                unlike, builder.graph.branch(condition, operands, *sides), strict=True
            ):
                then[i] = value
        return then
