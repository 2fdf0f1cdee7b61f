"""What `vitrify.compile` leaves on a module, and how that follows the module into its copies."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, SupportsIndex

import torch
from torch import nn

from vitrify._torch import locks, module_calls
from vitrify.frontend.inplace import entry_points
from vitrify.frontend.inplace.entry_points import Compiler, Method


class CallHook:
    """Waits for Python to call a module with tensors, and only then makes a part of its `forward`.

    Most modules are only ever called from within another's graph. Dynamo does not see the hook,
    so those cost no tracing time and no guards.
    """

    def __init__(
        self, module: nn.Module, path: str, compiler: Compiler, methods: Iterable[str] = ()
    ) -> None:
        self.module = module
        self.path = path
        self.compiler = compiler
        self.parts: dict[str, Method] = {}
        for method in methods:
            self._add(method)

    @staticmethod
    def of(module: nn.Module) -> "CallHook | None":
        found = module_calls.call_override(module)
        return found if isinstance(found, CallHook) else None

    @module_calls.never_traced_alone
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if module_calls.is_tracing():
            if not torch.compiler.is_dynamo_compiling() and self._is_missed():
                return _start_graph(self.module, args, kwargs)
        elif self._is_first_call(args, kwargs):
            with locks.hooking:
                if "forward" not in self.parts and CallHook.of(self.module) is self:
                    vars(self.module)[entry_points.slot(self.module, "forward")] = self._add(
                        "forward"
                    )
        return module_calls.call_with_hooks(self.module, args, kwargs)

    def _is_first_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        is_waiting = "forward" not in self.parts and entry_points.current() is None
        return is_waiting and entry_points.holds_tensors(args, kwargs)

    @module_calls.never_traced_alone
    def _is_missed(self) -> bool:
        """If a graph breaks in a loop, Dynamo runs the loop in Python and compiles what it calls.

        But it starts no graph in PyTorch's own code, so it would miss a `Linear` or a `Sequential`.
        """
        home = str(getattr(type(self.module).forward, "__module__", ""))
        return entry_points.current() is not None and home.startswith("torch.nn.")

    def attach(self) -> None:
        with locks.hooking:
            attributes = vars(self.module)
            module_calls.set_call_override(self.module, self)
            module_calls.set_replicator(self.module, self._replicate_module)
            attributes["__reduce_ex__"] = self.reduce_module
            for method, part in self.parts.items():
                slot = entry_points.slot(self.module, method)
                if attributes.get(slot) in (part.hidden, part.__wrapped__):
                    attributes[slot] = part

    def detach(self) -> None:
        """A part that another library has wrapped since stays where that library put it."""
        with locks.hooking:
            attributes = vars(self.module)
            module_calls.set_call_override(self.module, None)
            module_calls.set_replicator(self.module, None)
            attributes.pop("__reduce_ex__", None)
            for method, part in self.parts.items():
                if attributes.get(slot := entry_points.slot(self.module, method)) is part:
                    del attributes[slot]
                    if part.hidden is not None or slot != method:
                        attributes[slot] = part.__wrapped__

    def set_compiling(self, is_compiling: bool) -> None:
        """Reaches the parts too that others hold."""
        for part in self.parts.values():
            part.compiler = self.compiler if is_compiling else None

    def reduce_module(self, protocol: SupportsIndex) -> Any:
        """Has `copy` and `pickle` take the plain module, and give the copy a hook of its own."""
        with self._detached():
            recipe: Any = self.module.__reduce_ex__(protocol)
            methods = [method for method, part in self.parts.items() if part.hidden is None]
        make, arguments, *state = recipe
        return _remake, (make, arguments, self.path, self.compiler, methods), *state

    def _replicate_module(self) -> nn.Module:
        """A replica has weights of its own, and lasts one call: too short to be worth compiling."""
        with self._detached():
            return module_calls.replicate(self.module)

    @contextlib.contextmanager
    def _detached(self) -> Iterator[None]:
        with locks.hooking:
            self.detach()
            try:
                yield
            finally:
                self.attach()

    def _add(self, method: str) -> Method:
        part = self.parts[method] = Method(self.path, self.compiler, self.module, method)
        return part


def _start_graph(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module_calls.call_with_hooks(module, args, kwargs)


def _remake(
    make: Callable[..., nn.Module],
    arguments: tuple[Any, ...],
    path: str,
    compiler: Compiler,
    methods: list[str],
) -> nn.Module:
    """Saved models name this function."""
    module = make(*arguments)
    CallHook(module, path, compiler, methods).attach()
    return module
