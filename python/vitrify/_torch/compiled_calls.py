"""Which call of `torch.compile` each thread is in."""

import functools
import inspect
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch._dynamo import eval_frame, external_utils

_INLINING_WRAPPER = external_utils.wrap_inline(len).__code__
"""Dynamo puts this around what it would not trace by itself, such as PyTorch's own modules."""


@dataclass(eq=False)
class Call:
    context: Any
    function: Any
    outer: "Call | None"

    def leave(self) -> None:
        if self.outer is None:
            _innermost.pop(threading.get_ident(), None)
        else:
            _innermost[threading.get_ident()] = self.outer

    def compiled(self) -> Callable[..., Any]:
        """An equal of what `torch.compile` returned. To hold that itself would make a cycle."""
        again: Callable[..., Any] = self.context(self.function)
        return again

    def module(self) -> nn.Module | None:
        """The one that was given to `torch.compile`, or whose method was."""
        function = self.function
        if getattr(function, "__code__", None) is _INLINING_WRAPPER:
            function = inspect.getclosurevars(function).nonlocals.get("fn")
        owner = getattr(function, "__self__", function)
        return owner if isinstance(owner, nn.Module) else None


_innermost: weakref.WeakValueDictionary[int, Call] = weakref.WeakValueDictionary()
"""By thread. Only its frame holds a call, as some of Dynamo's errors skip the hooks on leaving."""


def current() -> Call | None:
    return _innermost.get(threading.get_ident())


def is_another_thread_calling() -> bool:
    return len(_innermost) > (current() is not None)


def _enter(context: Any, function: Any) -> Callable[[], None]:
    call = _innermost[threading.get_ident()] = Call(context, function, current())
    return call.leave


def _forget_other_threads() -> None:
    for thread in set(_innermost) - {threading.get_ident()}:
        del _innermost[thread]


@functools.cache
def install() -> None:
    """For every backend, since a function of the user's may call Vitrify's."""
    usual = eval_frame.OptimizeContext.__call__

    def wrap(context: Any, given: Any) -> Any:
        function = eval_frame.innermost_fn(given)
        if isinstance(function, nn.Module | type | staticmethod):
            return usual(context, given)  # Dynamo comes back with the function that it calls.
        own = object.__new__(type(context))  # One context may wrap many functions.
        hooks = [*context.enter_exit_hooks, functools.partial(_enter, context, function)]
        vars(own).update(vars(context), enter_exit_hooks=hooks)
        return usual(own, given)

    eval_frame.OptimizeContext.__call__ = wrap  # type: ignore[method-assign,assignment]
    os.register_at_fork(after_in_child=_forget_other_threads)
