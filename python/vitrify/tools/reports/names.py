"""Names the part and the module that some running code belongs to."""

import inspect
from collections.abc import Iterable, Mapping, Sequence

from torch import nn

from vitrify.frontend.dynamo.watching import Call, Site
from vitrify.frontend.inplace import entry_points


def is_within(path: str, outer: str) -> bool:
    return not outer or path == outer or path.startswith(f"{outer}.")


def ancestry(path: str) -> list[str]:
    """From the root's path, which is empty, down to this one."""
    steps = path.split(".") if path else []
    return [".".join(steps[:count]) for count in range(len(steps) + 1)]


def common_ancestor(paths: Iterable[str]) -> str:
    shared = set.intersection(*(set(ancestry(path)) for path in paths))
    return max(shared, key=len)


class Names:
    """Modules are known by their paths within the object that is studied."""

    def __init__(self, root: str, modules: Mapping[str, nn.Module]) -> None:
        self.modules = modules
        self._root = root
        self._paths = {id(module): path for path, module in modules.items()}
        self._traced_in: dict[Site, str] = {}
        self._parts: dict[entry_points.EntryPoint | None, str] = {None: root}
        self._splits: dict[tuple[entry_points.Compiler, str], bool] = {}

    def label(self, path: str) -> str:
        return path or self._root

    def path_of(self, module: object) -> str | None:
        return self._paths.get(id(module))

    def innermost(self, ids: Sequence[int], default: str) -> str:
        """The path of the last known module among these."""
        return next((self._paths[each] for each in reversed(ids) if each in self._paths), default)

    def running_module(self) -> str:
        """The innermost module that Python is running a method of."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            code = frame.f_code
            receiver = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            if (path := self.path_of(receiver)) is not None:
                return path
        return ""

    def running_part(self) -> str:
        """The blocks of a module that is compiled block by block count as that module."""
        part = entry_points.current()
        if part not in self._parts:
            self._parts[part] = self._name_part(part)
        return self._parts[part]

    def _name_part(self, part: entry_points.EntryPoint | None) -> str:
        if not isinstance(part, entry_points.Method) or (path := self.path_of(part.module)) is None:
            return self._root
        for outer in ancestry(path)[:-1]:
            if part.compiler and outer in self.modules and self._is_split(part.compiler, outer):
                return self.label(outer)
        return self.label(path) if part.method == "forward" else f"{self.label(path)}.{part.method}"

    def _is_split(self, compiler: entry_points.Compiler, path: str) -> bool:
        if (compiler, path) not in self._splits:
            self._splits[compiler, path] = compiler.splits(self.modules[path])
        return self._splits[compiler, path]

    def note_run(self, site: Site, running: str) -> None:
        """A graph first runs in the module that it was traced in, and may then serve others."""
        self._traced_in.setdefault(site, running)

    def module_of(self, call: Call, site: Site, running: str) -> str:
        traced_in = self._traced_in[site]
        path = self.innermost(call.modules, traced_in)
        if running == traced_in or not is_within(path, traced_in):
            return path
        inner = path.removeprefix(traced_in).removeprefix(".")
        return ".".join(filter(None, (running, inner)))
