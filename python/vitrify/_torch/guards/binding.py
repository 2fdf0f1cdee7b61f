"""Runs a guard program once in full, and writes a function that gives the same verdict far sooner.

A step is *stable* if its parent is, and a snapshot can tell that it still gives the same. The
function skips those, and compares the snapshot. It repeats only the others: the call's arguments,
properties, and what has been seen to change. Where one of those gives the same object each time,
that is *pinned*, and the steps from it are stable again.
"""

import re
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from vitrify._torch.guards.program import ROOTS, SCOPE, Program, fetcher, is_equal
from vitrify._torch.guards.watching import Classes, Watcher, is_inert

FAILURES = (AttributeError, LookupError, TypeError, ValueError, ArithmeticError, ImportError)
"""What a step raises if the values are not as they were."""

ELSEWHERE = -1
_TWICE = "no tensor is given twice"


@dataclass(frozen=True)
class Stale:
    """The function cannot tell, as something has changed since it was written."""

    step: int = ELSEWHERE
    is_pin: bool = False


Check = Callable[[Mapping[str, Any]], str | Stale | None]
"""Gives the reason for which a frame's locals do not suit, or None."""


@dataclass
class Lessons:
    """What has changed, though the verdict did not."""

    volatile: set[int] = field(default_factory=set)
    """The steps from which none is stable."""
    unpinned: set[int] = field(default_factory=set)


@dataclass
class _Group:
    """The stable steps from one object."""

    watcher: Watcher
    steps: list[int] = field(default_factory=list)
    """For each place in its snapshot."""


class _TensorCheck:
    """The quick check also fails on what may vary, and is then made anew."""

    def __init__(self, program: Program, numbers: Sequence[int], examples: Sequence[Any]) -> None:
        self._program, self._numbers = program, numbers
        self.is_alike = self._quick_check(examples)

    def misfit(self, *values: Any) -> str | None:
        for number, value in zip(self._numbers, values, strict=True):
            if not self._program.tensors[number].admits(value):
                return Reasons(self._program).of_step(number)
        if len(set(map(id, values))) < len(values):
            return _TWICE
        self.is_alike = self._quick_check(values)
        return None

    def _quick_check(self, examples: Sequence[Any]) -> Any:
        kinds = [self._program.tensors[number] for number in self._numbers]
        make: Any = TensorGuards
        return make(
            *examples,
            dynamic_dims_sizes=[list(kind.sizes) for kind in kinds],
            dynamic_dims_strides=[list(kind.strides) for kind in kinds],
        ).check


class Binder:
    def __init__(
        self,
        program: Program,
        scope: Mapping[str, Any],
        is_expected: Callable[[int, Any], bool],
        identified: Mapping[int, object],
        lessons: Lessons,
    ) -> None:
        """`is_expected` judges the value of each step in `identified`."""
        self._program, self._lessons = program, lessons
        self._is_expected, self._identified = is_expected, identified
        self._scope = {**SCOPE, **scope, "is_equal": is_equal, "Stale": Stale}
        self._reasons = Reasons(program)
        self._classes = Classes()
        self._lasting = _Group(Watcher(self._classes))
        self._parents = {step.parent for step in program.steps}
        self._inner_parents = {
            step.parent
            for number, step in enumerate(program.steps)
            if number not in program.of_arguments
        }
        self.values: dict[int, Any] = {}
        self._groups: dict[int, _Group] = {}
        self._repeated: set[int] = set()
        self._lines: list[str | _Group] = []
        self._held: list[object] = []
        self._tensors: list[int] = []
        """Those that are repeated, and that no line checks yet."""

    def bind(self, frame: Mapping[str, Any]) -> tuple[str | None, Check | None]:
        """The verdict, and the function unless that would tell nothing about the next call."""
        program = self._program
        for number in sorted(program.of_arguments):
            if not self._add(number, frame):
                return self._reasons.of_step(number), None
        # A call that does not suit mostly fails before any snapshot is compared.
        self._lines.sort(key=lambda line: isinstance(line, _Group))
        self._check_tensors()
        self._lines.append(self._lasting)
        for number in range(len(program.steps)):
            if number not in program.of_arguments and not self._add(number, frame):
                reason = self._reasons.of_step(number)
                self._lines.append(
                    "return Stale()" if number in self._repeated else f"return {reason!r}"
                )
                return reason, self._finish()
        self._check_tensors()
        self._add_relations()
        check = self._finish()
        verdict = check(frame)
        return ("it changed while it was checked" if isinstance(verdict, Stale) else verdict), check

    def _add(self, number: int, frame: Mapping[str, Any]) -> bool:
        """Each value is watched before it is read, lest another thread change it in between."""
        program, step = self._program, self._program.steps[number]
        parent, group = self.values.get(step.parent), self._groups.get(step.parent)
        if step.kind in ROOTS:
            group = None if step.kind == "local" else self._lasting
        elif group and (
            step.parent in self._lessons.volatile or not group.watcher.watch(step, parent)
        ):
            self._note(group, step.parent)
            group = None
        try:
            if step.kind in ROOTS:
                value = eval(step.source(""), self._scope, {"L": frame})
            else:
                value = fetcher(step.kind, step.argument if step.kind == "other" else None)(
                    parent, step.argument
                )
        except FAILURES:
            self._repeat(number)
            return False
        self.values[number] = value
        kind = program.tensors.get(number)
        if group:
            is_watched = not (
                kind and isinstance(value, Tensor)
            ) or group.watcher.snapshot.watch_tensor(value)
            self._note(group, step.parent)
            group = (
                group
                if is_watched and not isinstance(program.constants.get(number), list | set)
                else None
            )
        if group:
            self._groups[number] = group
            if is_inert(value):
                self._held.append(value)
        else:
            self._repeat(number)

        if number in program.constants and not is_equal(value, program.constants[number]):
            return False
        if number in self._identified and not self._is_expected(number, value):
            return False
        if kind and not kind.admits(value):
            return False
        if not group:
            self._tensors += [number] if kind else []
            self._pin(number, value)
        return True

    def _note(self, group: _Group, step: int) -> None:
        group.steps += [step] * (len(group.watcher.snapshot) - len(group.steps))

    def _repeat(self, number: int) -> None:
        program, step = self._program, self._program.steps[number]
        parent = "" if step.kind in ROOTS else self._name(step.parent)
        self._repeated.add(number)
        self._lines.append(f"value{number} = {step.source(parent)}")
        failure = f"return reason({number})"
        if number in self._identified:
            self._lines.append(f"if value{number} is not identified[{number}]: {failure}")
        if number in program.constants:
            constant = self._scope[f"constant{number}"] = program.constants[number]
            differs = f"value{number} is not constant{number}"
            if not isinstance(constant, bool | None):
                differs += f" and not is_equal(value{number}, constant{number})"
            self._lines.append(f"if {differs}: {failure}")

    def _name(self, number: int) -> str:
        """Of a step's value. The function keeps no module or tensor alive."""
        if number in self._repeated:
            return f"value{number}"
        value = self.values[number]
        if type(value).__weakrefoffset__ and not isinstance(
            value, types.MethodType | set | frozenset
        ):
            self._scope[f"stable{number}"] = weakref.ref(value)
            return f"stable{number}()"
        self._scope[f"stable{number}"] = value
        return f"stable{number}"

    def _pin(self, number: int, value: Any) -> None:
        is_argument = number in self._program.of_arguments
        if number not in (self._inner_parents if is_argument else self._parents):
            return
        if number in self._identified and isinstance(value, type):
            self._groups[number] = self._lasting if is_argument else self._new_group()
            return
        if number in self._lessons.unpinned or (
            is_inert(value) and not isinstance(value, types.ModuleType | type)
        ):
            return
        if isinstance(value, Tensor | types.MethodType | types.MappingProxyType | tuple):
            return
        if is_inert(value):
            self._held.append(value)
        self._lines.append(f"if id(value{number}) != {id(value)}: return Stale({number}, True)")
        group = self._groups[number] = self._new_group()
        # Another object may have taken its address.
        group.watcher.snapshot.watch_class_of(value)
        self._note(group, number)

    def _new_group(self) -> _Group:
        self._lines.append(group := _Group(Watcher(self._classes)))
        return group

    def _check_tensors(self) -> None:
        if not self._tensors:
            return
        name = f"tensors{len(self._lines)}"
        examples = [self.values[number] for number in self._tensors]
        self._scope[name] = _TensorCheck(self._program, self._tensors, examples)
        values = ", ".join(f"value{number}" for number in self._tensors)
        line = f"if not {name}.is_alike({values}) and (why := {name}.misfit({values})): return why"
        groups = (i for i, each in enumerate(self._lines) if isinstance(each, _Group))
        is_of_arguments = self._tensors[0] in self._program.of_arguments
        self._lines.insert(
            next(groups, len(self._lines)) if is_of_arguments else len(self._lines), line
        )
        self._tensors = []

    def _add_relations(self) -> None:
        program, values = self._program, self.values

        def address(number: int) -> str:
            return f"id(value{number})" if number in self._repeated else str(id(values[number]))

        for one, other in program.aliases:
            if not self._repeated.isdisjoint((one, other)) or values[one] is not values[other]:
                reason = f"{program.name(one)} is {program.name(other)}"
                self._lines.append(f"if {address(one)} != {address(other)}: return {reason!r}")
        stable = [id(values[number]) for number in program.tensors if number not in self._repeated]
        repeated = [address(number) for number in program.tensors if number in self._repeated]
        self._scope["stable_tensors"] = frozenset(stable)
        self._lines += [
            f"tensors = {{{', '.join(repeated)}}}" if repeated else "tensors = ()",
            f"if len(tensors) + len(stable_tensors) < {len(program.tensors)}"
            f" or not stable_tensors.isdisjoint(tensors): return {_TWICE!r}",
        ]
        for measure, number in sorted(
            set(re.findall(r"\b(size|stride)(\d+)\[", " ".join(program.conditions)))
        ):
            self._lines.append(f"{measure}{number} = {self._name(int(number))}.{measure}()")
        self._lines += [
            f"if not ({each}): return condition({i})" for i, each in enumerate(program.conditions)
        ]

    def _finish(self) -> Check:
        lines = []
        for i, line in enumerate(self._lines):
            if isinstance(line, str):
                lines.append(line)
            elif line.steps:
                self._scope[f"changes{i}"], self._scope[f"steps{i}"] = (
                    line.watcher.snapshot.first_change,
                    line.steps,
                )
                lines.append(f"if (place := changes{i}()) >= 0: return Stale(steps{i}[place])")
        self._scope |= {
            "identified": self._identified,
            "held": (self._held, list(self._classes.held)),
            "changed_class": self._classes.snapshot.first_change,
            "FAILURES": FAILURES,
            "reason": self._reasons.of_step,
            "condition": self._reasons.of_condition,
        }
        body = "\n        ".join(lines)
        source = f"""def check(L):
    if changed_class() >= 0: return Stale()
    try:
        {body}
    except FAILURES as error:
        return f"a value is missing: {{error!r}}"
"""
        exec(compile(source, "<vitrify guards>", "exec"), self._scope)
        check: Check = self._scope.pop("check")
        return check


@dataclass(frozen=True)
class Reasons:
    program: Program

    def of_step(self, number: int) -> str:
        name = self.program.name(number)
        if number in self.program.constants:
            return f"{name} == {self.program.constants[number]!r}"
        if (kind := self.program.tensors.get(number)) is not None:
            return f"{name} is {kind}"
        return f"{name} is as it was traced"

    def of_condition(self, number: int) -> str:
        def spell(measure: re.Match[str]) -> str:
            return f"{self.program.name(int(measure[2]))}.{measure[1]}()["

        return re.sub(r"\b(size|stride)(\d+)\[", spell, self.program.conditions[number])
