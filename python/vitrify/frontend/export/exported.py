"""An `ExportedProgram` as a source."""

import inspect
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from vitrify import _torch
from vitrify._torch import symbolic
from vitrify._torch.askers import Asker
from vitrify.frontend.export import exploring
from vitrify.frontend.export.declared import given_ranges
from vitrify.frontend.export.exploring import Exploration
from vitrify.frontend.export.interface import Interface, is_argument
from vitrify.frontend.export.obstacles import Obstacle, refusal
from vitrify.frontend.export.paths import Constant, Key, Path, Result
from vitrify.frontend.export.ranges import Domain, Point, Range, affine, requirement
from vitrify.frontend.export.sources import Outcome, Source, store, while_it_takes_them
from vitrify.lowering import nodes, sizes
from vitrify.runtime import structure
from vitrify.runtime.inputs import Input


def load(path: str | os.PathLike[str]) -> ExportedProgram:
    with open(path, "rb") as file:
        try:
            return torch.export.load(file)
        except Exception as error:
            raise ValueError(f"torch.export.load cannot read {os.fspath(path)}: {error}") from error


class Exported(Source):
    """Arguments are optional. They give the optimal shapes, and may restate the ranges."""

    def __init__(
        self, program: ExportedProgram, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._program = program
        named = {**program.state_dict, **program.constants}
        self.keys = list(program.state_dict)
        self.stored = store({k: x for k, x in named.items() if isinstance(x, Tensor)}, self.keys)
        placeholders = program.graph.find_nodes(op="placeholder")
        kinds = (spec.kind.name for spec in program.graph_signature.input_specs)
        self._traced = [
            nodes.traced(node)
            for node, kind in zip(placeholders, kinds, strict=True)
            if kind == "USER_INPUT"
        ]
        if any(map(exploring.is_number, self._traced)):
            problem = "the ExportedProgram takes an integer that varies"
            raise refusal(Obstacle(problem, "Pass the integer in a tensor, or as a tensor's size."))

        # Each stand-in is an object of its own, by which its placeholder can be found.
        stand_ins = [_stand_in(x) if isinstance(x, Tensor) else x for x in self._traced]
        call = symbolic.nest_arguments(program, stand_ins)
        own = Interface.of(_signature(program, *call), *call)
        positions = {id(leaf): position for position, leaf in enumerate(own.leaves.values())}
        self._inputs = [positions[id(x)] if is_argument(x) else Constant(x) for x in stand_ins]
        if not (args or kwargs) and program.example_inputs is not None:
            args, kwargs = program.example_inputs
        self.interface = _restated(own, args, kwargs) if args or kwargs else own
        self.domain = self._read_domain()
        self._path = self._read_path()

    def _read_domain(self) -> Domain:
        tensors = {k: x for k, x in zip(self._inputs, self._traced, strict=True) if type(k) is int}
        shapes = [tuple(map(_torch.expression, tensors[i].shape)) for i in range(len(tensors))]
        ranges: dict[sympy.Symbol, Range] = {}
        axes = [given_ranges(name, leaf) for name, leaf in self.interface.leaves.items()]
        for shape, given in zip(shapes, axes, strict=True):
            for size, axis in zip(shape, given, strict=False):
                if form := affine(size):
                    found = self._range_of(form[0], axis.of_root(*form[1:]), axis.low != axis.high)
                    found = found if size.is_Symbol else replace(found, name=str(form[0]))
                    ranges[form[0]] = ranges.get(form[0], found).within(found)
        domain = Domain(ranges, shapes)
        optimal = [[axis.opt for axis in given] for given in axes]
        widens = any(
            size.is_Integer and axis.low != axis.high
            for pair in zip(shapes, axes, strict=True)
            for size, axis in zip(*pair, strict=False)
        )
        if widens or domain.point_of(optimal) is None:
            taken = [list(map(domain.describe, shape)) for shape in shapes]
            raise ValueError(f"the arguments do not suit the ExportedProgram's shapes, {taken}")
        return domain

    def _range_of(self, symbol: sympy.Symbol, given: Range, is_restated: bool) -> Range:
        bounds = self._program.range_constraints[symbol]
        low, high = (int(end) if end.is_Integer else None for end in (bounds.lower, bounds.upper))
        # PyTorch lets a size be 1 wherever it may be 2, but 2 may be what the user meant.
        may_be_zero = low == 0
        low = min(given.low, 1) if may_be_zero else 1 if not low or given.low < low == 2 else low
        assert given.high is not None
        if given.low < low or given.high > (high or given.high):
            raise ValueError(
                f"the ExportedProgram takes {given.name} from {low} to {high or 'any size'}, and "
                "the arguments go beyond that"
            )
        return given if is_restated else Range(given.name, low, given.opt, high)

    def _read_path(self) -> Path:
        program = self._program
        feeds: list[Any] = exploring.feeds(program, self.stored, self._inputs)
        names = [node.name for node in program.graph.find_nodes(op="placeholder")]
        results = program.graph.output_node().args[0]
        assigned: dict[Key, int] = {}
        returned = []
        for position, spec in enumerate(program.graph_signature.output_specs):
            if spec.kind is OutputKind.USER_OUTPUT:
                value = nodes.traced_operand(results[position])
                is_leaf = exploring.is_tensor(value) or exploring.is_number(value)
                returned.append(_Returned(position, value) if is_leaf else value)
            elif spec.kind is OutputKind.USER_INPUT_MUTATION:
                assigned[feeds[names.index(spec.target)]] = position
            elif spec.kind.name.endswith("_MUTATION"):
                assigned[self.stored.aliases.get(spec.target, spec.target)] = position
            else:
                problem = f"the ExportedProgram gives a {spec.kind.name.lower().replace('_', ' ')}"
                raise refusal(Obstacle(problem, "Export the model for inference alone."))
        leaves, node = structure.flatten(
            symbolic.nest_result(program, returned),
            "",
            lambda x: isinstance(x, _Returned) and exploring.is_tensor(x.traced),
            lambda x: isinstance(x, _Returned),
        )
        outputs = [leaf.position for leaf in leaves.values()]
        return Path(program.graph_module, feeds, outputs, assigned, Result(node, list(leaves)))

    def explore(self, domain: Domain, point: Point, clamps: bool) -> Exploration:
        requirements = []

        def note(number: Any, _who: object, usual: Callable[[], Any]) -> Any:
            answer = usual()
            if found := requirement(_torch.expression(number), answer, Asker.MODEL):
                requirements.append(replace(found, location="a guard of the ExportedProgram"))
            return answer

        if self.domain.ranges and (guards := symbolic.guards(self._program)):
            with symbolic.answering(self._traced, note):
                guards(*self._traced)
        return Exploration(replace(domain, requirements=requirements), point, [self._path])

    def explore_at(self, shapes: Sequence[Sequence[int]], result: Result) -> None:
        return None

    def call(
        self, inputs: Sequence[Tensor], result: Result, updates: Collection[Key]
    ) -> list[Outcome]:
        calls = self.run_path(self._path, inputs, updates)
        return [next(calls), *while_it_takes_them(calls if updates else ())]


@dataclass(frozen=True)
class _Returned:
    position: int
    traced: object


def _stand_in(traced: Tensor) -> Input:
    return Input([sizes.typical(size) for size in traced.shape], dtype=traced.dtype)


def _signature(
    program: ExportedProgram, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Callable[..., Any]:
    """A function that has the parameters of the module that was exported."""
    call = program.module_call_graph[0].signature
    names = (call and call.forward_arg_names) or [f"arg_{i}" for i in range(len(args))]
    kind = inspect.Parameter
    parameters = [kind(name, kind.POSITIONAL_OR_KEYWORD) for name in names[: len(args)]]

    def forward() -> None: ...

    parameters += [kind(name, kind.KEYWORD_ONLY) for name in kwargs]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return forward


def _restated(own: Interface, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Interface:
    given = structure.Structure(own.parameters, own.positional, structure.TENSOR).bind(args, kwargs)
    leaves = {}
    for (name, expected), leaf in zip(own.leaves.items(), given, strict=True):
        if not is_argument(leaf) or str(leaf.dtype).removeprefix("torch.") != expected.dtype:
            raise TypeError(f"the ExportedProgram takes a tensor of {expected.dtype} for {name!r}")
        leaves[(leaf.name if isinstance(leaf, Input) else None) or name] = leaf
    if len(leaves) < len(given):
        raise ValueError("two inputs have the same name")
    return replace(own, leaves=leaves)
