"""Changes Dynamo's settings while it compiles a frame for Vitrify, and for no other backend."""

import functools
import inspect
import logging
import sys
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo import config, convert_frame
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import ExactWeakKeyDictionary, orig_code_map

from vitrify._torch import dynamo, module_calls

SETTINGS = {
    # Past these limits new cases run in eager. All the models of a class share one budget, and
    # so do all of transformers' models, so Dynamo's own 8 is spent at once.
    "recompile_limit": 256,
    "accumulated_recompile_limit": 1024,
    # Otherwise a recurrent layer breaks the graph, and runs in eager unannounced.
    "allow_rnn": True,
    # Otherwise a hook that is added after the first call never runs.
    "skip_nnmodule_hook_guards": False,
    # Otherwise, for a backend that is given as a function, tensors keep weak references from the
    # trace, and `swap_tensors` refuses them.
    "invalidate_compile_context_weakrefs": True,
}


@dataclass(frozen=True)
class Frame:
    """One that Dynamo is about to compile for Vitrify."""

    code: types.CodeType
    globals: dict[str, Any]
    locals: dict[str, Any]
    model: object
    """As `dynamo.current_model` has it."""
    keywords: Mapping[str, Any]
    """Those that the backend will get."""
    is_whole: bool
    """Whether a graph break is an error."""
    compile_id: Any
    filters_guards: bool
    """Whether the user has given a `guard_filter_fn`."""

    @staticmethod
    def note(message: str) -> None:
        _log.debug(message)

    def has_room(self) -> bool:
        """Whether Dynamo's limit allows it more code."""
        limit: int = config.recompile_limit
        return bool(self.compile_id.frame_compile_id < limit)


around_frames: list[Callable[[Frame, Callable[[], Any]], Any]] = []
"""It is given what compiles the frame, and gives that function's result or one like it."""

_log = logging.getLogger("vitrify.cache")
_our_code: Any = ExactWeakKeyDictionary()
_compiling: list[bool] = []
"""For each compile that is under way, the outermost first, whether it is Vitrify's."""


@functools.cache
def install() -> None:
    usual = convert_frame._compile

    def compile_frame(code: types.CodeType, *args: Any, **kwargs: Any) -> Any:
        backend = args[4] if len(args) > 4 else kwargs["compiler_fn"]
        is_ours = _is_ours(backend)
        undo = _apply_settings() if is_ours else lambda: None
        if is_ours:
            _our_code[code] = True
        # Dynamo compiles each `torch.cond` of an export for a backend of its own.
        _compiling.append(is_ours or dynamo.is_exporting.get())
        try:
            trace = functools.partial(usual, code, *args, **kwargs)
            if not (is_ours and around_frames):
                return trace()
            given = inspect.signature(usual).bind(code, *args, **kwargs).arguments
            keywords = _wrapper_in(backend).kwargs
            frame = Frame(
                code,
                given["globals"],
                given["locals"],
                backend,
                keywords,
                given["one_graph"],
                given["compile_id"],
                given["hooks"].guard_filter_fn is not None,
            )
            with module_calls.seeing_through():
                return around_frames[0](frame, trace)
        finally:
            _compiling.pop()
            undo()

    convert_frame._compile = compile_frame
    if not hasattr(fx._symbolic_trace, "_is_fx_tracing_tls"):
        _overlook_other_threads_traces()


def _is_ours(backend: object) -> bool:
    while backend is not None and getattr(backend, "_compiler_name", None) != "vitrify":
        backend = getattr(backend, "_torchdynamo_orig_backend", None)
    return backend is not None


def _wrapper_in(backend: Any) -> Any:
    while not isinstance(backend, torch._TorchCompileWrapper):
        if (backend := getattr(backend, "_torchdynamo_orig_backend", None)) is None:
            return types.SimpleNamespace(kwargs={})
    return backend


def _apply_settings() -> Callable[[], object]:
    """A value other than PyTorch's default prevails.

    Whether it was set says nothing: `config.patch` ends by setting the value that it found.
    """
    entries: Any = vars(config)["_config"]
    changes: dict[str, Any] = {
        name: value
        for name, value in SETTINGS.items()
        if name in entries and getattr(config, name) == entries[name].default
    }
    undo: Callable[[], object] = config._make_closure_patcher(**changes)()
    return undo


def _overlook_other_threads_traces() -> None:
    """Where all threads share FX's flag, a call would fail while any of them traces."""
    usual = vars(fx._symbolic_trace)["is_fx_symbolic_tracing"]

    @functools.wraps(usual)
    def is_tracing() -> bool:
        if not usual():
            return False
        context = sys._getframe(1).f_locals.get("self")
        return not _is_ours(getattr(context, "callback", None))

    vars(fx._symbolic_trace)["is_fx_symbolic_tracing"] = is_tracing


def is_another_backend_compiling() -> bool:
    return _compiling[:1] == [False]


def drop_our_graphs() -> None:
    """A function that was compiled for another backend too loses all of its graphs."""
    for reference in list(orig_code_map.refs.values()):
        if (code := reference()) is not None and orig_code_map[code] in _our_code:
            orig_code_map._remove_id(id(code))
    for reference in list(_our_code.refs.values()):
        if (code := reference()) is not None:
            torch._C._dynamo.eval_frame.reset_code(code)


def replace_option(name: str, value: object) -> None:
    """Changes an option that `torch.compile` is passing to the backend, but not the user's dict."""
    keywords = _wrapper_in(dynamo.current_model()).kwargs
    if name in keywords.get("options", ()):
        keywords["options"] = {**keywords["options"], name: value}


def guard_global_hooks(module: fx.GraphModule) -> None:
    """Has a graph that calls modules be traced again when a hook is put on all of them."""
    if not any(node.meta.get("nn_module_stack") for node in module.graph.nodes):
        return
    try:
        home = InstructionTranslator.current_tx().import_source(nn.modules.module.__name__)
    except AttributeError:  # The backend was called by something other than Dynamo.
        return
    for name in ("_global_forward_pre_hooks", "_global_forward_hooks"):
        install_guard(AttrSource(home, name).make_guard(GuardBuilder.SEQUENCE_LENGTH))
