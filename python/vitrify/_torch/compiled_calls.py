"""Which call of `torch.compile` each thread is in, for Vitrify's backend."""

import functools
import inspect
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from torch._dynamo import eval_frame, external_utils

from vitrify._torch import scope

_INLINING_WRAPPER = external_utils.wrap_inline(len).__code__
"""Dynamo puts this around what it would not trace by itself, such as PyTorch's own modules."""


class Call(NamedTuple):
    context: Any
    function: Any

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


_innermost: dict[int, Call] = {}
"""By thread."""


def current() -> Call | None:
    return _innermost.get(threading.get_ident())


def is_another_thread_calling() -> bool:
    return len(_innermost) > (current() is not None)


def _enter(call: Call) -> Callable[[], object]:
    thread, outer = threading.get_ident(), current()
    _innermost[thread] = call
    if outer is None:
        return functools.partial(_innermost.pop, thread, None)
    return functools.partial(_innermost.__setitem__, thread, outer)


def _forget_other_threads() -> None:
    for thread in _innermost.keys() - {threading.get_ident()}:
        del _innermost[thread]


@functools.cache
def install() -> None:
    usual = eval_frame.OptimizeContext.__call__

    def wrap(context: Any, function: Any) -> Any:
        # For a module or a class, Dynamo comes back with the method that it calls.
        if isinstance(function, nn.Module | type) or not scope.is_ours(context.callback):
            return usual(context, function)
        call = Call(context, eval_frame.innermost_fn(function))
        own = object.__new__(type(context))  # One context may wrap many functions.
        hooks = [*context.enter_exit_hooks, functools.partial(_enter, call)]
        vars(own).update(vars(context), enter_exit_hooks=hooks)
        return usual(own, function)

    eval_frame.OptimizeContext.__call__ = wrap  # type: ignore[method-assign,assignment]
    os.register_at_fork(after_in_child=_forget_other_threads)
