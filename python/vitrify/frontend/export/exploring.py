"""Traces each path through a model's Python code, by answering each `if` on data both ways."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind

from vitrify import _torch
from vitrify._torch import symbolic
from vitrify._torch.askers import Asker
from vitrify.errors import summarise
from vitrify.frontend.export import obstacles
from vitrify.frontend.export.interface import Interface
from vitrify.frontend.export.obstacles import Obstacle
from vitrify.frontend.export.paths import Constant, Key, Path, Question, Result
from vitrify.frontend.export.ranges import Domain, Point, Range, Requirement, affine, requirement
from vitrify.frontend.export.reading import Reading
from vitrify.frontend.export.slices import Slicer
from vitrify.frontend.export.snapshots import Snapshot
from vitrify.frontend.export.stored import Stored
from vitrify.runtime import structure

MOST_PATHS = 16
"""Each costs a trace of the whole model, and a copy of the code that follows its last `if`."""


@dataclass
class Exploration:
    domain: Domain
    """With what the traces found out about it."""
    point: Point
    """The sizes that were traced."""
    paths: list[Path] = field(default_factory=list)
    """All but those on which the model raises."""
    equalities: list[tuple[sympy.Expr, sympy.Expr]] = field(default_factory=list)
    obstacles: list[Obstacle] = field(default_factory=list)
    has_clamped: bool = False
    raised: list[str] = field(default_factory=list)
    """What the model raises on the paths that are left out."""


@dataclass(frozen=True)
class Subject:
    function: Callable[..., Any]
    owner: nn.Module | None
    """The module whose weights it uses."""
    interface: Interface
    stored: Stored
    clamps: bool = False
    """Whether slices are traced with their clamps."""


def explore(
    subject: Subject, domain: Domain, point: Point, result: Result | None = None
) -> Exploration:
    """If `result` is given, the outputs are its leaves, even those that are now constants."""
    found = Exploration(domain, point)
    pending: list[tuple[bool, ...]] = [()]
    asked: list[Question] = []
    raised = []
    for traced in range(1, MOST_PATHS + 1):
        attempt = _Attempt(subject, pending.pop(), result)
        path = attempt.trace(found)
        answers = [question.answer for question in attempt.questions]
        pending += [(*answers[:i], False) for i in range(len(attempt.script), len(answers))]
        asked += attempt.questions
        if attempt.error and answers and symbolic.is_raised_by_user(attempt.error):
            raised.append(obstacles.for_failure(attempt.error))
            found.raised.append(summarise(attempt.error).removesuffix(": "))
        elif path is not None:
            found.paths.append(path)
        elif attempt.error:
            found.obstacles.append(obstacles.for_failure(attempt.error))
        if traced + len(pending) > MOST_PATHS:
            found.obstacles += map(_too_many_paths, asked)
            break
        if not pending:
            break
    if not found.paths:
        found.obstacles += raised
    return found


def _too_many_paths(question: Question) -> Obstacle:
    return Obstacle(
        f"this decision on data helps to make more than {MOST_PATHS} paths through the model",
        "Write torch.where or torch.cond for an `if`, and torch.while_loop for a loop.",
        question.location,
    )


class _Endless(BaseException):
    """Ends a trace that asks too many questions. The model's own handlers must not catch it."""


class _Attempt:
    """One trace. It gives the answers of `script`, and then True."""

    def __init__(self, subject: Subject, script: Sequence[bool], result: Result | None) -> None:
        self.script = script
        self.questions: list[Question] = []
        self.error: Exception | None = None
        self._subject = subject
        self._result = result
        self._is_complete = False
        self._conditions: dict[sympy.Expr, torch.SymBool] = {}
        self._assigned: list[str] = []
        self._requirements: dict[Requirement, str] = {}
        self._sizes: list[list[Any]] = []
        self._slicer: Slicer | None = None

    def trace(self, found: Exploration) -> Path | None:
        """Adds to `found` what the path needs of the sizes."""
        shapes = zip(
            found.domain.shapes_at(found.point), self._subject.interface.dtypes, strict=True
        )
        examples = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in shapes]
        # Stated ranges would be refused for whatever an operation asks to choose a layout.
        dims = [
            [Dim.STATIC if size.is_Integer else Dim.AUTO for size in s] for s in found.domain.shapes
        ]
        try:
            with symbolic.tracing_for_vitrify():
                program = torch.export.export(
                    _Host(self._subject.owner, functools.partial(self._call, found.domain)),
                    (examples,),
                    dynamic_shapes=(dims,),
                    strict=False,
                )
        except Exception as error:
            self.error = self.error or error
            return None
        finally:
            found.has_clamped |= bool(self._slicer and self._slicer.has_clamped)
        self._report_sizes(found)
        count = len(program.graph_signature.output_specs)
        assigned = count - len(self._assigned)
        conditions = assigned - len(self.questions) * self._is_complete
        return Path(
            program.graph_module,
            feeds(program, self._subject.stored, range(len(examples)), prefix="model."),
            range(conditions),
            {name: assigned + number for number, name in enumerate(self._assigned)},
            self._result if self._is_complete else None,
            self.questions,
            range(conditions, assigned),
            obstacles.for_failure(self.error) if self.error else None,
        )

    def _call(self, domain: Domain, tensors: Sequence[Tensor]) -> list[Any]:
        """After a failure the graph is still made, for the obstacles in what came before."""
        self._sizes = [list(tensor.shape) for tensor in tensors]
        args, kwargs = self._subject.interface.call_with(tensors)
        if self._subject.clamps and domain.ranges:
            self._slicer = Slicer(domain, _declared_symbols(self._varying_axes(domain)))
        snapshot, before = Snapshot(self._subject.function), self._buffers()
        try:
            with (
                symbolic.calling_a_model(obstacles.is_users),
                symbolic.answering(tensors, self._answer),
                Reading(self._slicer),
            ):
                outputs = self._flatten(self._subject.function(*args, **kwargs))
            changed = {
                self._subject.stored.aliases.get(name, name): value
                for name, value in self._buffers().items()
                if value is not before.get(name, value)
            }
        except _Endless:
            return []
        except Exception as error:
            self.error = error
            return symbolic.traced_variables(error)
        finally:
            snapshot.restore()
        self._assigned, self._is_complete = list(changed), True
        return [*outputs, *self._conditions.values(), *changed.values()]

    def _buffers(self) -> dict[str, Tensor]:
        owner = self._subject.owner
        return {} if owner is None else dict(owner.named_buffers(remove_duplicate=False))

    def _flatten(self, value: object) -> list[Any]:
        if self._result is not None:
            return self._result.leaves(value)
        leaves, node = structure.flatten(value, "", is_tensor, is_number)
        self._result = Result(node, list(leaves))
        return list(leaves.values())

    def _answer(self, number: Any, who: Callable[[Any], Asker], usual: Callable[[], Any]) -> Any:
        expr = _torch.expression(number)
        if not _torch.is_from_data(number):
            answer = usual()
            if (found := requirement(expr, answer, who(answer))) is not None:
                self._note(found)
            return answer
        if not (who(None) is Asker.MODEL and isinstance(number, torch.SymBool)):
            return usual()
        for asked, question in zip(self._conditions, self.questions, strict=True):
            if asked in (expr, sympy.Not(expr)):
                return question.answer == (asked == expr)
        if (count := len(self.questions)) == MOST_PATHS:
            raise _Endless
        answer = count >= len(self.script) or self.script[count]
        self._conditions[expr] = number
        self.questions.append(Question(obstacles.current_location(), answer))
        return answer

    def _note(self, found: Requirement) -> None:
        if found not in self._requirements:
            self._requirements[found] = obstacles.current_location()

    def _varying_axes(self, domain: Domain) -> list[tuple[sympy.Expr, Any]]:
        """Each size as it was declared, and as it is traced."""
        return [
            (declared, traced)
            for shapes in zip(domain.shapes, self._sizes, strict=True)
            for declared, traced in zip(*shapes, strict=True)
            if not declared.is_Integer
        ]

    def _report_sizes(self, found: Exploration) -> None:
        domain = found.domain
        axes = self._varying_axes(domain)
        renamed = _declared_symbols(axes)
        ranges = dict(domain.ranges)
        for declared, traced in axes:
            found.equalities.append((declared, _torch.expression(traced).xreplace(renamed)))
            if isinstance(traced, torch.SymInt) and (form := affine(declared)):
                low, high = _torch.bounds(_torch.expression(traced), traced)
                seen = Range("", low or 0, 0, high).of_root(*form[1:])
                ranges[form[0]] = ranges[form[0]].narrowed(seen)
        requirements = [
            replace(each.substituted(renamed), location=where)
            for each, where in self._requirements.items()
            if each.is_users or each.condition.free_symbols <= renamed.keys()
        ]
        found.domain = Domain(ranges, domain.shapes, [*domain.requirements, *requirements])


def _declared_symbols(axes: Sequence[tuple[sympy.Expr, Any]]) -> dict[sympy.Expr, sympy.Expr]:
    return {
        symbolic.first_expression(traced): declared
        for declared, traced in axes
        if isinstance(traced, torch.SymInt)
    }


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def is_number(value: object) -> bool:
    return isinstance(value, _torch.Symbolic)


def feeds(
    program: ExportedProgram, stored: Stored, inputs: Sequence[Key | Constant], prefix: str = ""
) -> list[Key | Constant]:
    """What each placeholder takes, given what those of the call's own leaves do."""
    tensors: Mapping[str, Any] = {**program.state_dict, **program.constants}
    given = iter(inputs)
    found = []
    for spec in program.graph_signature.input_specs:
        if spec.kind is InputKind.USER_INPUT:
            found.append(next(given))
        elif isinstance(tensor := tensors.get(spec.target or ""), Tensor):
            name = str(spec.target).removeprefix(prefix)
            if spec.kind is InputKind.CONSTANT_TENSOR:
                name = stored.name_of(tensor, name)
            found.append(stored.aliases.get(name, name))
        else:
            problem = f"the model takes {spec.arg.name}, which is not a tensor"
            raise obstacles.refusal(Obstacle(problem, "Keep the model's state in buffers."))
    return found


class _Host(nn.Module):
    """Gives `torch.export` a flat call, and a module whose weights to lift."""

    def __init__(self, model: nn.Module | None, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self._call = model, call

    def forward(self, tensors: Sequence[Tensor]) -> Any:
        return self._call(tensors)
