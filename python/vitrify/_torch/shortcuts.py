"""Calls a frame that Dynamo has compiled whole, without entering Dynamo.

Vitrify has the frame's guards, and its code starts no other graph. So all that Dynamo's wrapper and
its hook in the interpreter would do is to find the one by the other, which takes longer.
"""

import inspect
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._dynamo import eval_frame
from torch._dynamo.utils import orig_code_map

from vitrify import _torch, releases
from vitrify._torch import scope
from vitrify._torch.guards.checking import Guards


class _Variant(NamedTuple):
    """Dynamo's cache owns both."""

    guards: "weakref.ref[Guards]"
    code: "weakref.ref[types.CodeType]"


class _Thread(threading.local):
    calling: "Shortcut | None" = None
    """The one that has entered Dynamo."""
    passing: "Shortcut | None" = None
    """The one that has not."""


_thread = _Thread()


class Shortcut:
    """Stands for what `torch.compile` gave."""

    def __init__(self, compiled: Callable[..., Any], on_entering: Callable[[], None]) -> None:
        """`on_entering` is called before each call that Dynamo gets."""
        self.compiled, self._on_entering = compiled, on_entering
        self._function: Any = getattr(compiled, "_torchdynamo_orig_callable", None)
        self._variants: tuple[_Variant, ...] = ()
        self._code: types.CodeType | None = None
        self._locals: types.CodeType | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._variants and (code := self._find(args, kwargs)) is not None:
            # A graph that falls back and then raises may have changed the thread's modes.
            torch._C._dynamo_save_local_dispatch_key_set()
            outer, _thread.passing = _thread.passing, self
            try:
                return self._with_code(code)(*args, **kwargs)
            except BaseException:
                torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(0)
                raise
            finally:
                _thread.passing = outer
                torch._C._dynamo_restore_local_dispatch_key_set()
        self._on_entering()
        outer, _thread.calling = _thread.calling, self
        try:
            return self.compiled(*args, **kwargs)
        finally:
            _thread.calling = outer

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> types.CodeType | None:
        stance = eval_frame._stance
        if stance.stance != "default" or stance.backend or _torch.is_profiling():
            return None
        if self._locals is None or self._function.__code__ is not self._code:
            return None
        try:
            frame = self._with_code(self._locals)(*args, **kwargs)
        except (TypeError, NameError):  # The function itself will say what is wrong.
            return None
        variants = self._variants
        for variant in variants:
            guards, code = variant.guards(), variant.code()
            # `torch.compiler.reset` empties this table, and may not free the code at once.
            if guards and id(code) in orig_code_map.values and guards.objection(frame) is None:
                if variant is not variants[0]:
                    self._variants = variant, *(each for each in variants if each is not variant)
                return code
        return None

    def _with_code(self, code: types.CodeType) -> Callable[..., Any]:
        like = self._function
        made = types.FunctionType(code, like.__globals__, None, like.__defaults__, like.__closure__)
        made.__kwdefaults__ = like.__kwdefaults__
        return made

    def _add(self, frame: scope.Frame, guards: Guards, code: types.CodeType) -> None:
        function = self._function
        if not inspect.isfunction(function):
            return
        if function.__code__ is frame.code and function.__globals__ is frame.globals:
            alive = [x for x in self._variants if x.code() and self._code is frame.code]
            self._variants = ()
            self._code, self._locals = frame.code, _giving_locals(frame.code)
            self._variants = _Variant(weakref.ref(guards), weakref.ref(code)), *alive


def running_function() -> Callable[..., Any] | None:
    """What `torch.compile` gave, within a call that went past it."""
    return _thread.passing.compiled if _thread.passing else None


def offer(frame: scope.Frame, guards: Guards, code: types.CodeType) -> None:
    """Of a frame that has just been compiled, with no graph break."""
    if _thread.calling is not None and releases.is_newest(torch.__version__):
        _thread.calling._add(frame, guards, code)


def _giving_locals(code: types.CodeType) -> types.CodeType:
    """Code with the same parameters and closure, which returns them by name."""
    found = inspect.getargs(code)
    parameters = found.args[: code.co_argcount]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    if found.varargs or code.co_kwonlyargcount:
        parameters += [f"*{found.varargs or ''}", *found.args[code.co_argcount :]]
    if found.varkw:
        parameters.append(f"**{found.varkw}")
    names = filter(None, (*found.args, found.varargs, found.varkw, *code.co_freevars))
    items = ", ".join(f"{name!r}: {name}" for name in names)
    enclosing = eval(
        f"lambda {', '.join(code.co_freevars)}: lambda {', '.join(parameters)}: {{{items}}}"
    )
    result: types.CodeType = enclosing(*code.co_freevars).__code__
    return result
