"""A part is a function, or a module's method, that compiles when Python calls it."""

import functools
import inspect
import threading
import types
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from vitrify._torch import locks, module_calls, regions
from vitrify._torch.shortcuts import Shortcut
from vitrify.frontend.dynamo import caller
from vitrify.frontend.dynamo.backend import backend
from vitrify.frontend.inplace import blocks, libraries
from vitrify.frontend.inplace.progress import Progress
from vitrify.frontend.inplace.users_hooks import UsersHooks

MAX_NESTING = 3
"""How deep in a call's lists, mappings and dataclasses a tensor is looked for."""

_CAN_ISOLATE = "isolate_recompiles" in inspect.signature(torch.compile).parameters


@dataclass(frozen=True)
class Settings:
    """The keywords of `vitrify.compile`."""

    options: Mapping[str, object]
    dynamic: bool | None
    fullgraph: bool
    regional: bool | None
    guard_filter_fn: Callable[..., Any] | None = None

    @property
    def allows_python(self) -> bool:
        """Whether a module that could be compiled whole may be left to Python."""
        return not (self.fullgraph or self.options.get("require_full_compilation"))


class Compiler:
    """Serves one call of `vitrify.compile`, and the copies of what that compiled."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._compiled: dict[Hashable, Callable[..., Any]] = {}

    def __deepcopy__(self, memo: object) -> "Compiler":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiler, (self.settings,)

    def compiled(self, function: Callable[..., Any], owner: type | None) -> Callable[..., Any]:
        """Modules of one class share their graphs, and spend no other model's recompiles."""
        key = function, owner, module_calls.global_hooks()  # Dynamo has no guard on those.
        if (compiled := self._compiled.get(key)) is None:
            keywords: dict[str, Any] = {"isolate_recompiles": True} if _CAN_ISOLATE else {}
            options: dict[str, Any] = dict(self.settings.options)
            if self.settings.guard_filter_fn is not None:
                options["guard_filter_fn"] = self.settings.guard_filter_fn
            with locks.hooking:
                compiled = torch.compile(
                    function,
                    backend=backend,  # Looking up a name imports all of PyTorch's own backends.
                    dynamic=self.settings.dynamic,
                    fullgraph=self.settings.fullgraph,
                    options=options,
                    **keywords,
                )
            regions.drop_graphs_with(compiled)
            compiled = self._compiled.setdefault(key, Shortcut(compiled, _follow_progress))
        return compiled

    def splits(self, module: nn.Module) -> bool:
        """Whether a module stays Python, so that its repeated blocks share one compile."""
        if self.settings.regional is not None:
            return self.settings.regional and blocks.has_repeats(module)
        return self.settings.allows_python and blocks.repeats_save_time(module)


class _Thread(threading.local):
    progress: Progress | None = None


_thread = _Thread()


@module_calls.never_traced_alone
def current() -> "EntryPoint | None":
    """The one that this thread is running or compiling."""
    return cast("EntryPoint | None", caller.thread.entry_point)


class EntryPoint:
    """Only the outermost part of a call compiles. Those that it calls become part of its graph."""

    def __init__(self, name: str, compiler: Compiler, path: str = "") -> None:
        self.path = path
        """Of its module, within the object that was compiled."""
        self.name = name
        """What progress calls it."""
        self.compiler: Compiler | None = compiler
        """None once it has been restored: whoever still holds the part then runs the original."""
        self.calls = 0
        """How often it has run through the compiler."""

    @property
    def owner(self) -> nn.Module | None:
        return None

    def _run(
        self,
        function: Callable[..., Any],
        owner: type | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        assert self.compiler is not None
        compiled = self.compiler.compiled(function, owner)
        self.calls += 1
        caller.thread.entry_point = self
        try:
            return compiled(*args, **kwargs)
        finally:
            caller.thread.entry_point = None


def slot(module: nn.Module, method: str) -> str:
    """The attribute that a method's part takes.

    That is beneath accelerate's hooks, which move weights, and which it takes off together with
    whatever lies on top of them.
    """
    return "_old_forward" if method == "forward" and "_old_forward" in vars(module) else method


class Method(EntryPoint, module_calls.Transparent):
    """Lies among a module's attributes, where it hides the method of its class."""

    def __init__(self, path: str, compiler: Compiler, module: nn.Module, method: str) -> None:
        owner = path or type(module).__name__
        super().__init__(owner if method == "forward" else f"{owner}.{method}", compiler, path)
        self.module = module
        self.method = method
        self.hidden: Callable[..., Any] | None = vars(module).get(slot(module, method))
        """What another library had put in this place."""
        self._wrap(getattr(type(module), method))
        self._is_split: bool | None = None
        self._users_hooks = UsersHooks(module)

    @property
    def owner(self) -> nn.Module | None:
        return self.module

    @module_calls.never_traced_alone
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (module_calls.is_tracing() or caller.thread.entry_point):
            kind = type(self.module)
            if (function := getattr(kind, self.method)) is not self._function:
                self._wrap(function)
            if self._compiles(args, kwargs):
                # accelerate only moves the class's own method there.
                if self.hidden not in (None, types.MethodType(self._function, self.module)):
                    return self._run(_call, kind, (self.hidden, *args), kwargs)
                call = libraries.Call(self._function, (self.module, *args), kwargs)
                return libraries.run(call, lambda x: self._run(x.function, kind, x.args, x.kwargs))
        if self.hidden is not None:
            return self.hidden(*args, **kwargs)
        return self._function(self.module, *args, **kwargs)

    def _compiles(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self.compiler is None or not holds_tensors(args, kwargs):
            return False
        if self._is_split is None:
            self._is_split = self.compiler.splits(self.module)
        is_watched = self.compiler.settings.allows_python and self._users_hooks.are_present()
        return not (self._is_split or is_watched)

    def _wrap(self, function: Callable[..., Any]) -> None:
        self._function = function
        """Dynamo cannot look this up itself, in a class that was given to `allow_in_graph`."""
        self.__wrapped__ = self.hidden or types.MethodType(function, self.module)
        """Libraries read a method's signature, also while they are traced."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "__wrapped__"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._wrap(self._function)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__", "__self__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __repr__(self) -> str:
        return f"<{type(self.module).__name__}.{self.method}, compiled by Vitrify>"


class Function(EntryPoint):
    """Stands for a function. In a class it is a method, as the function would be."""

    __wrapped__: Callable[..., Any]
    __qualname__: str

    def __init__(self, function: Callable[..., Any], compiler: Compiler) -> None:
        functools.update_wrapper(self, function)
        super().__init__(getattr(function, "__qualname__", type(function).__name__), compiler)

    @module_calls.never_traced_alone
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if module_calls.is_tracing() or caller.thread.entry_point or self.compiler is None:
            return self.__wrapped__(*args, **kwargs)
        return self._run(self.__wrapped__, None, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        is_method = instance is not None and inspect.isfunction(self.__wrapped__)
        return types.MethodType(self, instance) if is_method else self

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function has given its name away, so it can only be pickled by that name."""
        found: object = inspect.getmodule(self.__wrapped__)
        for name in self.name.split("."):
            found = getattr(found, name, None)
        return self.name if found is self else (Function, (self.__wrapped__, self.compiler))

    def __repr__(self) -> str:
        return f"<{self.name}, compiled by Vitrify>"


def holds_tensors(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    return any(_holds_tensor(value, MAX_NESTING) for value in (*args, *kwargs.values()))


def _holds_tensor(value: object, depth: int) -> bool:
    if isinstance(value, Tensor):
        return True
    if isinstance(value, Mapping):
        value = list(value.values())
    elif fields := getattr(type(value), "__dataclass_fields__", None):
        value = [getattr(value, name, None) for name in fields]
    return (
        depth > 0
        and isinstance(value, list | tuple)
        and any(_holds_tensor(item, depth - 1) for item in value)
    )


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _follow_progress() -> None:
    module_calls.follow_compiles(_show_progress, _hide_progress)


def _show_progress(*_: object) -> None:
    if caller.thread.entry_point is not None:
        _thread.progress = Progress(caller.thread.entry_point.name)


def _hide_progress(*_: object) -> None:
    if _thread.progress is not None:
        _thread.progress.finish()
        _thread.progress = None
