"""`vitrify.compile` and `vitrify.restore`."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from vitrify.calibration import Calibration
from vitrify.errors import OptionError
from vitrify.execution.reporting import warn_of_idle_patterns
from vitrify.frontend.inplace import methods, walk
from vitrify.frontend.inplace.call_hooks import CallHook
from vitrify.frontend.inplace.entry_points import Compiler, EntryPoint, Function, Method, Settings
from vitrify.options import parse

_SWITCHES = "dynamic", "fullgraph", "regional"
_LOSSY = frozenset(("quantization", "sparsify", "quantize_attention", "quantize_depthwise"))


def read_settings(keywords: Mapping[str, Any]) -> Settings:
    """Raises `OptionError` now, where `torch.compile` would on the first call."""
    options = dict(keywords)
    switches = {name: options.pop(name, None) for name in _SWITCHES}
    for name, value in switches.items():
        if value is not None and not isinstance(value, bool):
            raise OptionError(f"{name} must be True, False or None, not {value!r}")
    guard_filter = options.pop("guard_filter_fn", None)
    if guard_filter is not None and not callable(guard_filter):
        raise OptionError(f"guard_filter_fn must be a function or None, not {guard_filter!r}")
    mode = options.pop("mode", None)
    parsed = parse(options, mode, others=(*_SWITCHES, "guard_filter_fn"))
    if mode is not None:  # `torch.compile` takes a mode or options, and not both.
        options["mode"] = mode
    if parsed.torch_executed_ops:  # Their names can be pickled.
        options["torch_executed_ops"] = parsed.torch_executed_ops
    if parsed.calibration is not None:  # All the parts must share one.
        options["calibration"] = parsed.calibration
    if parsed.is_automatic and switches["regional"] is None:
        switches["regional"] = False  # Accuracy is judged on a graph's outputs.
    is_whole = bool(switches["fullgraph"])
    return Settings(options, switches["dynamic"], is_whole, switches["regional"], guard_filter)


def compile(target: Any, settings: Settings, path: str = "") -> Any:
    """`path` is that of a module within what the settings were given for."""
    compiled = _compile(target, settings, path)
    if isinstance(calibration := settings.options.get("calibration"), Calibration):
        try:
            calibration.run(compiled)
        except BaseException:
            restore(compiled)
            raise
    return compiled


def _compile(target: Any, settings: Settings, path: str = "") -> Any:
    compiler = Compiler(settings)
    if isinstance(target, Function):
        if target.compiler is None or target.compiler.settings != settings:
            target.compiler = compiler
        return target
    if (bound := _binding(target)) is not None:
        holder, name = bound
        return getattr(_compile(holder, settings), name)
    if inspect.isroutine(target) or isinstance(target, functools.partial):
        _refuse_if_deferred(target)
        return Function(target, compiler)
    _hook_modules(target, compiler, path)
    return target


def restore(target: Any) -> Any:
    if isinstance(target, Function):
        target.compiler = None
        return target.__wrapped__
    if (bound := _binding(target)) is not None:
        holder, name = bound
        return getattr(restore(holder), name)
    for module in walk.modules(target).values():
        _take_off(module)
    return target


def parts(target: Any) -> dict[str, EntryPoint]:
    if isinstance(target, Function):
        return {target.name: target} if target.compiler and target.calls else {}
    return {
        f"{path}.{method}".removeprefix("."): part
        for path, module in walk.modules(owner(target)).items()
        if (hook := CallHook.of(module))
        for method, part in hook.parts.items()
        if part.calls
    }


def owner(target: Any) -> Any:
    """The object whose modules a method uses, or else the target itself."""
    return target if (bound := _binding(target)) is None else bound[0]


@contextlib.contextmanager
def set_aside(target: Any) -> Iterator[Any]:
    """Gives the target as it was before any `compile`, and afterwards puts everything back.

    Whatever is compiled within the block is traced afresh, and undone at its end.
    """
    if isinstance(target, Function):
        yield target.__wrapped__
        return
    holder, name = _binding(target) or (target, None)
    hooks = [hook for module in walk.modules(holder).values() if (hook := _take_off(module))]
    try:
        yield holder if name is None else getattr(holder, name)
    finally:
        restore(holder)
        for hook in hooks:
            hook.attach()
            hook.set_compiling(True)


def _refuse_if_deferred(function: Any) -> None:
    kinds = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if any(is_kind(function) for is_kind in kinds):
        raise TypeError(
            f"vitrify.compile cannot compile {function!r}, whose body runs only after its call has "
            "returned; compile the model or the function that it calls"
        )


def _hook_modules(target: object, compiler: Compiler, prefix: str) -> None:
    found = {f"{prefix}.{path}".strip("."): x for path, x in walk.modules(target).items()}
    if not found:
        raise TypeError(f"vitrify.compile {walk.describe_search(target)}")
    if not prefix:
        warn_of_idle_patterns(parse(compiler.settings.options).quantization, found)
    # Beside a model, modules without weights are transforms and losses: cheap, and of any size.
    chosen = {path: module for path, module in found.items() if _has_weights(module)} or found
    chosen = _beside_quantized_parts(target, chosen, compiler.settings)
    inner = {id(child) for module in chosen.values() for child in module.children()}
    for path, module in chosen.items():
        if (hook := CallHook.of(module)) and hook.compiler.settings == compiler.settings:
            continue
        _take_off(module)
        # A direct call of `forward` passes the hook by.
        entries = [] if id(module) in inner else ["forward"]
        entries += methods.computing_methods(module)
        CallHook(module, path, compiler, entries).attach()


def _beside_quantized_parts(
    target: object, modules: dict[str, nn.Module], settings: Settings
) -> dict[str, nn.Module]:
    """Leaves out each part that a call of its own quantized, unless `settings` speak of that.

    The modules around it then stay Python, as their graphs would take it in.
    """
    if not _LOSSY.isdisjoint(settings.options):
        return modules
    kept = {
        path: module
        for path, module in modules.items()
        if module is not target and (hook := CallHook.of(module)) and not hook.path
        if any(hook.compiler.settings.options.get(name) for name in _LOSSY)
    }
    if not kept:
        return modules
    parts = {id(module) for module in kept.values()}
    within = {id(inner) for module in kept.values() for inner in module.modules()}
    around = [
        module
        for module in modules.values()
        if id(module) not in within and not parts.isdisjoint(map(id, module.modules()))
    ]
    if around and settings.fullgraph:
        raise OptionError(
            f"{next(iter(kept))!r} was compiled with a quantization of its own, which one graph of "
            "the whole cannot keep; give quantization in this call, or restore that module first"
        )
    for module in around:
        _take_off(module)
    left_out = within | set(map(id, around))
    return {path: module for path, module in modules.items() if id(module) not in left_out}


def _take_off(module: nn.Module) -> CallHook | None:
    if hook := CallHook.of(module):
        hook.detach()
        hook.set_compiling(False)
    return hook


def _binding(target: Any) -> tuple[Any, str] | None:
    """For a method of something that holds modules: that object, and the method's name."""
    if isinstance(target, Method):
        return target.module, target.method
    if inspect.ismethod(target) and walk.modules(target.__self__):
        return target.__self__, target.__name__
    return None


def _has_weights(module: nn.Module) -> bool:
    return next(itertools.chain(module.parameters(), module.buffers()), None) is not None
