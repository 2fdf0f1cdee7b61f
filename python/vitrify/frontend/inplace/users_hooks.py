"""Notices the user's own hooks inside a module.

Such a hook collects, counts or prints. Traced, it would have the whole module compiled again on
each call, as its list grows. So the modules around it stay Python while it is there. A library's
hooks are part of how its models compute, and are traced. A hook on all modules only watches.
"""

import functools
import inspect
import site
from collections.abc import Mapping

from torch import nn
from torch.utils.hooks import RemovableHandle

from vitrify._torch import module_calls

_LIBRARIES = (*site.getsitepackages(), site.getusersitepackages())


class UsersHooks:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._handles_made: int | None = None
        self._found: list[tuple[Mapping[int, object], int]] = []

    def are_present(self) -> bool:
        """Searches only if some hook has been registered, anywhere, since the last time."""
        if module_calls.global_hooks() and next(self._module.children(), None) is not None:
            return True
        if self._handles_made != RemovableHandle.next_id:
            self._handles_made = RemovableHandle.next_id
            self._found = [
                (hooks, key)
                for inner in self._module.modules()
                if inner is not self._module
                for hooks in module_calls.forward_hooks(inner)
                for key, hook in hooks.items()
                if not _is_a_librarys(hook)
            ]
        return any(key in hooks for hooks, key in self._found)


def _is_a_librarys(hook: object) -> bool:
    while isinstance(hook, functools.partial):
        hook = hook.func
    home = inspect.getmodule(hook if inspect.isroutine(hook) else type(hook))
    return str(getattr(home, "__file__", "")).startswith(_LIBRARIES)
