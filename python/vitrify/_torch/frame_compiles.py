"""Takes part in Dynamo's compile of a frame: gives it other guards, or code that was kept."""

import builtins
import contextlib
import functools
import importlib
import inspect
import itertools
import types
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dynamo import convert_frame
from torch._dynamo.guards import GuardBuilder, GuardManagerWrapper, make_dupe_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import (
    is_from_global_source,
    is_from_local_source,
    is_from_skip_guard_source,
)
from torch._dynamo.types import GuardedCode, wrap_guarded_code
from torch._dynamo.utils import orig_code_map
from torch._dynamo.variables import builder
from torch._guards import GuardsSet, Source
from torch.utils._ordered_set import OrderedSet

from vitrify import releases
from vitrify._torch import around, replaced, scope, shortcuts, unseen, weight_paths
from vitrify._torch.guards.binding import FAILURES
from vitrify._torch.guards.checking import Guards
from vitrify._torch.guards.translate import Untranslatable, translate

_RESUMED = "torch_dynamo_resume_in"


@dataclass(frozen=True)
class Traced:
    """A frame that Dynamo has compiled, and whose guards Vitrify checks."""

    guards: Guards
    values: Mapping[int, Any]
    code: types.CodeType
    """What runs in its place."""
    installed: Mapping[str, object]
    """The globals that Dynamo made for that."""
    imports: Mapping[str, str]
    inlined: list[types.CodeType]
    has_break: bool


@dataclass(frozen=True)
class Resume:
    """The rest of a function after a graph break."""

    code: types.CodeType

    @staticmethod
    def of(value: object) -> "Resume | None":
        if not isinstance(value, types.FunctionType):
            return None
        code = value.__code__
        if value.__name__ == "_make_fn":
            code = inspect.getclosurevars(value).nonlocals["code"]
        return Resume(code) if code.co_name.startswith(_RESUMED) else None

    def function(self, name: str, scope: dict[str, Any]) -> Callable[..., Any]:
        if self.code.co_freevars:
            return functools.partial(types.FunctionType, self.code, scope, name, None)
        return types.FunctionType(self.code, scope, name)


@contextlib.contextmanager
def taking_over_guards(frame: scope.Frame) -> Iterator[list[Traced]]:
    """Around a compile, under Dynamo's lock. The list gets an item if Vitrify's guards serve."""
    found: list[Traced] = []
    usual = convert_frame.DynamoOutput.build_guards

    def build_guards(output: Any, code: types.CodeType, *args: Any, **kwargs: Any) -> Any:
        hooks = kwargs.get("hooks")
        is_customized = kwargs.get("save") or (
            hooks and (hooks.guard_filter_fn or hooks.guard_fail_fn)
        )
        if code is not frame.code or is_customized:
            return usual(output, code, *args, **kwargs)
        graph = output.tracer_output.output_graph
        (sizes,) = (guard for guard in graph.guards if guard.create_fn_name() == "SHAPE_ENV")
        # This only has Dynamo write out its conditions on sizes.
        with (
            replaced(
                graph.tracing_context.guards_context,
                "dynamo_guards",
                GuardsSet(OrderedSet([sizes])),
            ),
            replaced(GuardBuilder, "add_python_lambda_leaf_guard_to_root", lambda *_, **__: None),
        ):
            built = usual(output, code, *args, **kwargs)
        try:
            unchecked = spared.get(graph.tracing_context, unseen.Unseen())
            program, objects = translate(graph, sizes.code_list or (), unchecked)
            guards = Guards(program, objects, scope_of(frame))
            if (values := guards.start(frame.locals)) is None:
                raise Untranslatable(guards.objection(frame.locals))
        except (Untranslatable, *FAILURES) as reason:
            frame.note(f"Dynamo's own guards serve, because {reason}")
            return usual(output, code, *args, **kwargs)
        built.guard_manager = _manager(frame, guards)
        names = graph.installed_globals & set(_names_in(output.bytecode))
        installed = {name: frame.globals[name] for name in names}
        found.append(
            Traced(
                guards,
                values,
                output.bytecode,
                installed,
                graph.import_sources,
                graph.traced_code,
                graph.compile_subgraph_reason.graph_break,
            )
        )
        if not found[-1].has_break:
            shortcuts.offer(frame, guards, output.bytecode)
        return built

    with (
        replaced(convert_frame.DynamoOutput, "build_guards", build_guards),
        replaced(builder, "make_dupe_guard", _alias_guard),
        weight_paths.passing_modules(frame.model),
        unseen.finding() as spared,
        _writing_no_unused_code(),
    ):
        yield found


@contextlib.contextmanager
def _writing_no_unused_code() -> Iterator[None]:
    """Dynamo makes a module of its graph just to add assertions, and never calls that one."""
    if not releases.is_newest(torch.__version__):
        yield
        return
    graphs: list[fx.Graph] = []

    def before_assertions(usual: Callable[[Any], None], output: Any) -> None:
        usual(output)
        graphs[:] = [output.graph]

    def recompile(usual: Callable[..., Any], module: fx.GraphModule) -> Any:
        return graphs.clear() if module.graph in graphs else usual(module)

    with (
        around(OutputGraph, "remove_unused_get_attr_nodes", before_assertions),
        around(fx.GraphModule, "recompile", recompile),
    ):
        yield


def _alias_guard(source: Source, first: Source | None) -> Callable[..., None] | None:
    """Dynamo has none if one is a global and the other is not, and then guards on neither."""
    if not first or first == source or is_from_skip_guard_source(first):
        return None
    if not all(is_from_local_source(x) or is_from_global_source(x) for x in (source, first)):
        return make_dupe_guard(source, first)
    return functools.partial(GuardBuilder.DUPLICATE_INPUT, source_b=first)


def _names_in(code: types.CodeType) -> Iterator[str]:
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return itertools.chain(code.co_names, *inner)


def scope_of(frame: scope.Frame) -> dict[str, Any]:
    found = frame.globals.get("__builtins__", builtins)
    return {"G": frame.globals, "B": found if isinstance(found, dict) else vars(found)}


class _Manager(GuardManagerWrapper):
    def clone_with_chosen_sources(self, *_: Any) -> Any:
        """Gives the guards that `skip_guard_eval_unsafe` leaves: here, the one that there is."""
        return self.root


def _manager(frame: scope.Frame, guards: Guards) -> Any:
    manager = _Manager()
    manager.root.add_lambda_guard(guards, ["Vitrify's check"], None)
    manager.global_scope, manager.closure_vars = {"G": frame.globals}, {}
    manager.finalize()
    return manager


def backend_result(value: object) -> tuple[object, weight_paths.Paths | None]:
    """What the backend gave, if this is that as Dynamo installed it, and the way to its weights."""
    inner = getattr(value, "_torchdynamo_orig_callable", None)
    return (inner.graph, inner.paths) if type(inner) is weight_paths.WithWeights else (inner, None)


def adopt(
    frame: scope.Frame,
    guards: Guards,
    code: types.CodeType,
    installed: Mapping[str, object],
    imports: Mapping[str, str],
    graphs: Mapping[str, Callable[..., Any]],
    has_break: bool,
) -> Any:
    """What Dynamo's compile would have given. The names in `installed` and `graphs` are another
    process's, so they are changed."""
    for alias, module in imports.items():
        frame.globals[alias] = importlib.import_module(module)
    suffix = uuid.uuid4().hex
    names = {name: f"{name}_{suffix}" for name in (*installed, *graphs)}
    code = code.replace(co_names=tuple(names.get(name, name) for name in code.co_names))
    for name, value in installed.items():
        frame.globals[names[name]] = (
            value.function(name, frame.globals) if isinstance(value, Resume) else value
        )
    for name, graph in graphs.items():
        frame.globals[names[name]] = torch.compiler.disable(graph)
    weakref.finalize(code, _remove, frame.globals, list(names.values())).atexit = False
    orig_code_map[code] = frame.code
    convert_frame.output_codes.add(code)
    if not has_break:
        shortcuts.offer(frame, guards, code)
    label = f"Torch-Compiled Region: {frame.compile_id}"
    return wrap_guarded_code(GuardedCode(code, _manager(frame, guards), frame.compile_id, label))


def _remove(scope: dict[str, Any], names: list[str]) -> None:
    for name in names:
        scope.pop(name, None)
