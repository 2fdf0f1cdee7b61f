"""Checks a program against PyTorch, at the ends of its range and on each side of each branch."""

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vitrify import _core
from vitrify._torch.askers import Asker
from vitrify.errors import AccuracyWarning, InputError, summarise
from vitrify.execution.comparison import relative_error
from vitrify.execution.reporting import callers_level
from vitrify.frontend.export import draws, obstacles, samples, ties
from vitrify.frontend.export.obstacles import Obstacle, refusal
from vitrify.frontend.export.paths import Key, Path, Result, steerable_branches
from vitrify.frontend.export.ranges import Domain, Point, holds
from vitrify.frontend.export.sources import Outcome, Source
from vitrify.quantization import autoquant
from vitrify.runtime.program import Program

TOLERANCE = 1e-3
"""Ten times what whole models are tested to. A wrong trace is wrong by far more."""

TOLERANCE_OF_16_BITS = 5e-2
"""About six roundings of bfloat16, which eager makes where fused kernels do not."""

_SLACK = 8
"""How much further than nudged inputs move eager's answer rounding may move the program's."""

_LEAST_SQNR = 6.0
"""In decibels. A quantized program whose error is half as large as its answer is of no use."""

_SEED = 0

_CALLS = ("", " in a second call", " in a third call, on other inputs", " in a fourth call")

_REPORT = (
    "If vitrify.find_divergence names an operation, this is a fault in Vitrify: please report it. "
    "Otherwise the model does what a trace cannot see: keep its state in buffers, and do not "
    "ask torch.compiler.is_exporting."
)


@dataclass(frozen=True)
class Checker:
    source: Source
    domain: Domain
    paths: Sequence[Path]
    result: Result
    updates: Sequence[Key]
    tolerance: float
    is_random: bool

    @functools.cached_property
    def _points(self) -> dict[str, Point]:
        return self.domain.corners() | self.domain.probes()

    def _call(self, inputs: Sequence[Tensor]) -> list[Outcome]:
        with self._drawing():
            return self.source.call(inputs, self.result, self.updates)

    def _drawing(self) -> contextlib.AbstractContextManager[Any]:
        return draws.AsInAProgram(_SEED) if self.is_random else contextlib.nullcontext()

    def check(self, program: Program) -> None:
        """Leaves the state of the program as it was."""
        found = []
        for name, point in self._points.items():
            try:
                inputs, expected = self._first_to_run(point, self._call)
            except InputError:
                found.append(self._mismatch(name, point, "eager's result nests otherwise"))
            except Exception as error:
                if name in self.domain.corners():
                    found.append(self._eager_failure(name, point, error))
            else:
                if difference := self._difference(program, inputs, (), expected, self._call):
                    found.append(self._mismatch(name, point, difference))
        if found:
            raise refusal(*found)

    def check_quantized(self, program: Program) -> None:
        """It is held to less."""
        found = []
        for name, point in self._points.items():
            try:
                inputs, expected = self._first_to_run(point, self._call)
            except Exception:  # `check` has judged that.
                continue
            found += self._check_quantized(name, program, inputs, expected[0])
        if found:
            raise refusal(*found)

    def check_branches(self, make_steered: Callable[[], Program], depth: int) -> None:
        """Forces both PyTorch and a copy of the program down each path, whatever the data says."""
        steered = functools.cache(make_steered)
        found, unchecked = [], dict.fromkeys(self._courses(depth), "")
        for name, point in self._points.items():
            paths = self._paths_at(point, depth)
            if [path.questions for path in paths] != [path.questions for path in self.paths]:
                found.append(self._mismatch(name, point, "the model tests other data"))
                continue
            for number, sides in self._courses(depth):
                eager = functools.partial(self._run_forced, paths[number], sides)
                try:
                    inputs, expected = self._first_to_run(point, eager)
                except Exception as error:
                    if (number, sides) in unchecked:
                        unchecked[number, sides] = summarise(error)
                    continue
                unchecked.pop((number, sides), None)
                steering = [torch.tensor([number, *sides])]
                if difference := self._difference(steered(), inputs, steering, expected, eager):
                    course = _describe_course(self.paths[number], sides)
                    found.append(self._mismatch(f"{name}, {course}", point, difference))
        if found:
            raise refusal(*found)
        for (number, sides), failure in unchecked.items():
            _warn(
                f"Export could not check the program {_describe_course(self.paths[number], sides)}"
                f": on inputs that do not go that way, PyTorch fails with {failure}"
            )

    def _run_forced(
        self, path: Path, sides: Sequence[bool], inputs: Sequence[Tensor]
    ) -> list[Outcome]:
        with self._drawing():
            return [next(self.source.run_path(path, inputs, self.updates, sides))]

    def _courses(self, depth: int) -> Iterator[tuple[int, tuple[bool, ...]]]:
        if len(self.paths) == 1 and depth == 0:
            return
        for number, path in enumerate(self.paths):
            own = min(depth, max((d + 1 for _, d in steerable_branches(path.module)), default=0))
            for sides in itertools.product((True, False), repeat=own):
                yield number, (*sides, *[True] * (depth - own))

    def _paths_at(self, point: Point, depth: int) -> Sequence[Path]:
        """At a size of 1 the code may go another way, and within a `torch.cond` do so unseen."""
        shapes = self.domain.shapes_at(point)
        sizes = zip(*map(itertools.chain.from_iterable, (self.domain.shapes, shapes)), strict=True)
        is_small = any(size <= 1 and not declared.is_Integer for declared, size in sizes)
        if not (self._assumptions_broken_at(point) or (depth and is_small)):
            return self.paths
        paths = self.source.explore_at(shapes, self.result)
        return self.paths if paths is None else paths

    def _assumptions_broken_at(self, point: Point) -> list[tuple[str, str]]:
        return [
            (self.domain.describe(each.condition), each.location)
            for each in self.domain.requirements
            if each.is_users and not holds(each.condition, point)
        ]

    def _first_to_run(
        self, point: Point, eager: Callable[[Sequence[Tensor]], list[Outcome]]
    ) -> tuple[list[Tensor], list[Outcome]]:
        """Inputs that PyTorch takes, and its answers. Raises the first failure if it takes none."""
        failures = []
        for inputs in samples.candidates(self.source.interface, self.domain.shapes_at(point)):
            try:
                return inputs, eager(inputs)
            except Exception as error:
                failures.append(error)
        raise failures[0]

    def _run(self, program: Program, inputs: Sequence[Tensor], calls: int) -> list[Outcome]:
        outcomes, program = [], program.session().seed(_SEED)
        for call in [inputs, *itertools.islice(samples.later_calls(inputs), calls - 1)]:
            copies = [x.clone() for x in call]
            outputs = program.run(*copies)
            values: dict[Any, Any] = {**dict(enumerate(copies)), **program.state()}
            updates = {key: torch.as_tensor(values[key]) for key in self.updates}
            outcomes.append(Outcome(list(map(torch.as_tensor, outputs)), updates))
        return outcomes

    def _difference(
        self,
        program: Program,
        inputs: Sequence[Tensor],
        steering: Sequence[Tensor],
        expected: Sequence[Outcome],
        eager: Callable[[Sequence[Tensor]], list[Outcome]],
    ) -> str | None:
        """How a program's answers differ from PyTorch's, if by more than rounding explains."""
        try:
            actual = self._run(program, [*inputs, *steering], len(expected))
        except (InputError, _core.Error) as error:
            return f"the program fails with {summarise(error)}"
        nudged = functools.cache(lambda: self._named(eager(samples.nudged(inputs))))
        theirs = self._named(expected)
        for name, ours in self._named(actual).items():
            if ours.shape != theirs[name].shape:
                return f"{name} has the shape {list(ours.shape)}, not {list(theirs[name].shape)}"
            if not theirs[name].is_floating_point():
                if count := self._count_wrong(name, ours, theirs[name], inputs, eager):
                    return f"{name} is wrong in {count} of {ours.numel()} elements"
                continue
            if (gap := relative_error(ours, theirs[name])) <= self.tolerance:
                continue
            # A sum that cancels, or a value near a step, is as unsteady in PyTorch itself.
            try:
                unsteadiness = relative_error(nudged()[name], theirs[name])
            except Exception:
                unsteadiness = 0.0
            if not gap <= _SLACK * unsteadiness < math.inf:
                return f"{name} has a relative error of {gap:.2g}"
        return None

    def _count_wrong(
        self,
        name: str,
        actual: Tensor,
        expected: Tensor,
        inputs: Sequence[Tensor],
        eager: Callable[[Sequence[Tensor]], list[Outcome]],
    ) -> int:
        """Of integers or bools. Rounding may turn an argmax or a comparison, and nothing else."""
        has_16_bits = self.tolerance == TOLERANCE_OF_16_BITS
        return ties.count_unexplained(
            actual, expected, lambda moved: self._named(eager(moved))[name], inputs, has_16_bits
        )

    def _named(self, outcomes: Sequence[Outcome]) -> dict[str, Tensor]:
        inputs = list(self.source.interface.leaves)
        named = {}
        for outcome, when in zip(outcomes, _CALLS, strict=False):
            for name, tensor in zip(self.result.names, outcome.outputs, strict=True):
                named[f"the output {name!r}{when}"] = tensor
            for key, tensor in outcome.updates.items():
                name = key if isinstance(key, str) else inputs[key]
                named[f"the new value of {name!r}{when}"] = tensor
        return named

    def _check_quantized(
        self, name: str, program: Program, inputs: Sequence[Tensor], expected: Outcome
    ) -> list[Obstacle]:
        (actual,) = self._run(program, inputs, 1)
        pairs = zip(actual.outputs, expected.outputs, strict=True)
        floats = [pair for pair in pairs if pair[1].is_floating_point()]
        advice = "Choose a scheme with more bits, or exempt some layers."
        if any((~ours.isfinite() & theirs.isfinite()).any() for ours, theirs in floats):
            return [Obstacle(f"at {name}, quantizing makes an output infinite or NaN", advice)]
        sqnr = autoquant.sqnr([ours for ours, _ in floats], [theirs for _, theirs in floats])
        if sqnr < _LEAST_SQNR and name == next(iter(self._points)):
            _warn(f"Quantizing leaves a signal-to-noise ratio of only {sqnr:.1f} dB. {advice}")
        return []

    def _where(self, name: str, point: Point) -> str:
        sizes = [f"{self.domain.ranges[symbol].name} = {size}" for symbol, size in point.items()]
        return f"{name} ({', '.join(sizes)})" if sizes else name

    def _mismatch(self, name: str, point: Point, difference: str) -> Obstacle:
        problem = f"the program differs from eager at {self._where(name, point)}: {difference}"
        ways_out = "Start the range at 2, or write code that is the same for all sizes."
        if broken := self._assumptions_broken_at(point):
            return Obstacle(problem, f"Tracing assumes {broken[0][0]}. {ways_out}", broken[0][1])
        for each in self.domain.requirements:
            if each.asker is Asker.OPERATION and not holds(each.allowing_one(), point):
                assumed = f"An operation was traced for {self.domain.describe(each.condition)}."
                return Obstacle(problem, f"{assumed} Narrow the range.", each.location)
        if any(size <= 1 and size != self.domain.ranges[s].opt for s, size in point.items()):
            cause = "Tracing assumes that no size is 1, which squeeze() and broadcasts tell apart."
            return Obstacle(problem, f"{cause} {ways_out}")
        return Obstacle(problem, _REPORT)

    def _eager_failure(self, name: str, point: Point, error: Exception) -> Obstacle:
        return Obstacle(
            f"the model itself fails at {self._where(name, point)}: {summarise(error)}",
            "State a range that the model takes. If it needs particular values, pass example "
            "tensors and dynamic_shapes in place of vitrify.Input.",
            obstacles.for_failure(error).location,
        )


def _describe_course(path: Path, sides: Sequence[bool]) -> str:
    steps = [f"{question.answer} at {question.location}" for question in path.questions]
    steps += [f"{side} in torch.cond" for side in sides]
    return f"on the side that is {', then '.join(steps)}"


def _warn(message: str) -> None:
    warnings.warn(message, AccuracyWarning, stacklevel=callers_level())
