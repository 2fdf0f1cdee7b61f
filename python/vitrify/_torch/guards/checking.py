"""The guards of one compiled frame, as Dynamo calls them."""

import os
import sysconfig
import threading
import types
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch._C._dynamo.guards import GlobalStateGuard

from vitrify import _torch
from vitrify._torch import modes
from vitrify._torch.guards import fingerprints
from vitrify._torch.guards.binding import ELSEWHERE, FAILURES, Binder, Check, Lessons, Stale
from vitrify._torch.guards.fingerprints import Fingerprints, Unrecognisable
from vitrify._torch.guards.program import SCOPE, Program

_VERSIONED = (
    _torch.TORCH_FOLDER,
    os.path.dirname(os.path.dirname(_torch.__file__)) + os.sep,
    "<frozen ",
)
"""The releases of these are part of every key, as Python's is."""


class Mismatch(Exception):
    """Dynamo takes an exception for a failed guard, and logs its message as the reason."""


class _Thread(threading.local):
    interruption: BaseException | None = None


_thread = _Thread()


def raise_interruption() -> None:
    """Raises what Dynamo swallowed in a check, such as `KeyboardInterrupt`, as it then compiles."""
    interruption, _thread.interruption = _thread.interruption, None
    if interruption is not None:
        raise interruption


@dataclass(frozen=True)
class Portable:
    """Guards for another process."""

    program: Program
    names: frozenset[str]
    objects: Mapping[int, tuple[str, int]]
    """By step: the fingerprint of what it must give, and the first step that gives that."""
    functions: Mapping[int, str]


class Guards:
    """They hold for the state that the thread has when they are made."""

    def __init__(
        self, program: Program, objects: dict[int, object], scope: Mapping[str, Any]
    ) -> None:
        self._program, self._objects, self._scope = program, objects, scope
        self._state, self._keys = GlobalStateGuard(), modes.dispatch_keys()
        # Each compile adds to the globals.
        self._lessons = Lessons(
            {i for i, step in enumerate(program.steps) if step.kind == "globals"}
        )
        self._checks: dict[tuple[int, ...], tuple[Check, str | None, list[weakref.ref[Any]]]] = {}
        """By the addresses of the modules among the arguments, each with its first verdict."""
        paths = "".join(f"{program.source(number)}, " for number in program.owners)
        self._owners: Callable[[Any], tuple[Any, ...]] = eval(f"lambda L: ({paths})", dict(SCOPE))

    def __call__(self, frame: Mapping[str, Any]) -> bool:
        if _thread.interruption is not None:
            return False
        try:
            reason = self.objection(frame)
        except BaseException as interruption:
            _thread.interruption = interruption
            return False
        if reason is not None:
            raise Mismatch(reason)
        return True

    def objection(self, frame: Mapping[str, Any]) -> str | None:
        if not (modes.are_plain() and self._state.check() and modes.dispatch_keys() == self._keys):
            return "gradients, autocast and the other modes are as they were traced"
        try:
            key = tuple(map(id, self._owners(frame)))
        except FAILURES as error:
            return f"a value is missing: {error!r}"
        if (known := self._checks.get(key)) is None:
            return self._bind(frame, self._is_same)[0]
        verdict = known[0](frame)
        if not isinstance(verdict, Stale):
            return verdict
        reason = self._bind(frame, self._is_same)[0]
        if verdict.step != ELSEWHERE and reason == known[1]:
            (self._lessons.unpinned if verdict.is_pin else self._lessons.volatile).add(verdict.step)
        return reason

    def _is_same(self, number: int, value: object) -> bool:
        return value is self._objects[number]

    def _bind(
        self, frame: Mapping[str, Any], is_expected: Callable[[int, Any], bool]
    ) -> tuple[str | None, dict[int, Any]]:
        binder = Binder(self._program, self._scope, is_expected, self._objects, self._lessons)
        reason, check = binder.bind(frame)
        if check is not None:
            owners = [binder.values[number] for number in self._program.owners]
            key, guards = tuple(map(id, owners)), weakref.ref(self)

            def forget(_: object) -> None:
                if (alive := guards()) is not None:
                    alive._checks.pop(key, None)

            mortal = (owner for owner in owners if type(owner).__weakrefoffset__)
            self._checks[key] = check, reason, [weakref.ref(owner, forget) for owner in mortal]
        return reason, binder.values

    def start(self, frame: Mapping[str, Any]) -> dict[int, Any] | None:
        """Checks the frame that was traced. Gives the value of each step, if it passes."""
        reason, values = self._bind(frame, self._is_same)
        return values if reason is None else None

    def export(
        self, values: Mapping[int, Any], root: types.CodeType, traced: Collection[types.CodeType]
    ) -> Portable:
        """Raises `Unrecognisable` unless another process would see a change to any traced code."""
        names = fingerprints.names_in(traced)
        known, firsts = Fingerprints(names), dict[int, int]()
        objects = {
            number: (known.of(value), firsts.setdefault(id(value), number))
            for number, value in self._objects.items()
        }
        functions = {number: known.of(values[number]) for number in self._program.functions}
        known.of(root)
        for code in traced:
            if code not in known.codes and not _is_versioned(code.co_filename):
                raise Unrecognisable(f"no guard leads to {code.co_name} in {code.co_filename}")
        return Portable(self._program, names, objects, functions)

    @staticmethod
    def recognise(
        portable: Portable, scope: Mapping[str, Any], frame: Mapping[str, Any]
    ) -> "Guards | None":
        """The guards of another process, if this frame passes them."""
        known = Fingerprints(portable.names)
        objects: dict[int, object] = dict.fromkeys(portable.objects)
        firsts: dict[int, int] = {}
        by_first: dict[int, int] = {}

        def is_expected(number: int, value: object) -> bool:
            fingerprint, first = portable.objects[number]
            objects[number] = value
            # What was one object must be one, and what were two must be two.
            is_paired = firsts.setdefault(id(value), first) == first and by_first.setdefault(
                first, id(value)
            ) == id(value)
            return is_paired and fingerprints.is_lasting(value) and known.of(value) == fingerprint

        guards = Guards(portable.program, objects, scope)
        try:
            reason, values = guards._bind(frame, is_expected)
            if reason is None and all(
                known.of(values[n]) == x for n, x in portable.functions.items()
            ):
                return guards
        except Unrecognisable:
            pass
        return None


def _is_versioned(file: str) -> bool:
    is_standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    return is_standard or file.startswith(_VERSIONED)
