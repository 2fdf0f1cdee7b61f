"""Calls the user's object, in eager and compiled, and leaves it as it was found."""

import contextlib
import copy
import inspect
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from vitrify._torch import tracing
from vitrify.errors import CompilationError, FallbackWarning, check_call
from vitrify.execution import weights
from vitrify.frontend.inplace import inplace, walk
from vitrify.frontend.inplace.call_hooks import CallHook
from vitrify.frontend.inplace.entry_points import Function, Settings
from vitrify.tools.reports.names import ancestry

_T = TypeVar("_T")


@dataclass(frozen=True)
class Outcome:
    result: Any
    start: float
    """On the clock of `time.monotonic`."""
    seconds: float


class Study:
    """Each call starts from the same arguments, buffers and random state."""

    def __init__(
        self,
        plain: Callable[..., Any],
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        settings: Sequence[tuple[Any, Settings, str]],
    ) -> None:
        """`settings` says what to compile, and how: `plain` itself, or modules by their paths."""
        self.name: str = _name(plain)
        self.modules = _modules_of(plain, arguments[0])
        self.outermost = {
            path: module
            for path, module in self.modules.items()
            if self.modules.keys().isdisjoint(ancestry(path)[:-1])
        }
        self._plain = self._compiled = plain
        self._arguments = arguments
        self._settings = settings
        self._generators = [(torch.default_generator, torch.get_rng_state())]
        self._generators += [(each, each.get_state()) for each in torch.cuda.default_generators]
        map_leaves(arguments, self._note_argument)
        self._buffers = [
            (module, name, buffer, buffer.clone())
            for module in self.modules.values()
            for name, buffer in module.named_buffers(recurse=False)
            if type(buffer) is Tensor and buffer.layout == torch.strided and not buffer.is_meta
        ]

    def call_eagerly(self) -> Outcome:
        """Until `restore`, `compile` puts a little Python in its way."""
        with torch.compiler.set_stance("force_eager"):
            return self._call(self._plain)

    def compile(self) -> None:
        """This may call the model, to calibrate it."""
        for target, settings, path in self._settings:
            hook = CallHook.of(target) if isinstance(target, nn.Module) else None
            if hook is None or hook.compiler.settings != settings:
                compiled = inplace.compile(target, settings, path)
                self._compiled = compiled if target is self._plain else self._compiled

    def restore(self) -> None:
        for target, _, _ in self._settings:
            inplace.restore(target)

    def call_compiled(self) -> Outcome:
        try:
            return self._call(self._compiled)
        except Exception as error:
            if isinstance(cause := tracing.backends_error(error), CompilationError):
                raise cause from None
            raise

    def rewind(self) -> None:
        for generator, state in self._generators:
            generator.set_state(state)
        for module, name, buffer, saved in self._buffers:
            if getattr(module, name, buffer) is not buffer:
                setattr(module, name, buffer)
            # A needless write would have the weights prepared again.
            if _was_written(buffer, saved):
                with torch.inference_mode(buffer.is_inference()):
                    buffer.copy_(saved)

    def forget_weights(self) -> None:
        for module in self.outermost.values():
            weights.refresh(module)

    def _note_argument(self, argument: object) -> None:
        if isinstance(argument, torch.Generator):
            self._generators.append((argument, argument.get_state()))
        elif isinstance(argument, Iterator):
            raise TypeError(
                f"an argument is a {type(argument).__name__}, which the first of several calls "
                "would use up; pass a list, or something else that can be iterated again"
            )

    def _call(self, function: Callable[..., Any]) -> Outcome:
        self.rewind()
        copies: dict[int, Any] = {}

        def copied(leaf: object) -> object:
            """One memo keeps the tensors that share memory doing so."""
            is_data = type(leaf) is Tensor and leaf.is_leaf
            return copy.deepcopy(leaf, copies) if is_data else leaf

        return _timed(function, *map_leaves(self._arguments, copied))


def _was_written(buffer: Tensor, saved: Tensor) -> bool:
    if (buffer.dtype, buffer.shape) != (saved.dtype, saved.shape) or buffer.equal(saved):
        return False
    return bool(((buffer != saved) & ~(buffer.isnan() & saved.isnan())).any())


def now() -> float:
    """`time.monotonic`, once the GPUs that hold tensors have done their work."""
    for ordinal in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        if torch.cuda.memory_reserved(ordinal):
            torch.cuda.synchronize(ordinal)
    return time.monotonic()


def _timed(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Outcome:
    start = now()
    result = function(*args, **kwargs)
    return Outcome(result, start, now() - start)


CALLER = _timed.__code__
"""The frames below this one are the user's."""


@contextlib.contextmanager
def study(
    model: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, options: Mapping[str, Any]
) -> Iterator[Study]:
    """Without options, whatever `vitrify.compile` had compiled gets the options that it had."""
    _check(model, args, kwargs)
    given = inplace.read_settings(options)
    model = tracing.without_torch_compile(model)
    earlier = [] if options else _earlier_settings(model)
    with (
        inplace.set_aside(model) as plain,
        tracing.afresh(),
        torch.no_grad(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", FallbackWarning)
        settings = [(plain if x is model else x, each, path) for x, each, path in earlier]
        subject = Study(plain, (tuple(args), dict(kwargs or {})), settings or [(plain, given, "")])
        # What is prepared anew can be measured, and is not left to take the user's memory.
        subject.forget_weights()
        try:
            yield subject
        finally:
            subject.rewind()
            subject.forget_weights()


@contextlib.contextmanager
def setting(variable: ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _check(model: object, args: object, kwargs: object) -> None:
    if not callable(model):
        raise TypeError(
            f"a {type(model).__name__} cannot be called; pass the method that runs it, such as "
            "model.generate"
        )
    check_call(args, kwargs)


def _earlier_settings(model: Any) -> list[tuple[Any, Settings, str]]:
    if isinstance(model, Function):
        return [(model, model.compiler.settings, "")] if model.compiler else []
    hooks = map(CallHook.of, walk.modules(inplace.owner(model)).values())
    return [(hook.module, hook.compiler.settings, hook.path) for hook in hooks if hook]


def _name(plain: Any) -> str:
    if inspect.ismethod(plain):
        return f"{type(plain.__self__).__name__}.{plain.__name__}"
    return str(getattr(plain, "__name__", type(plain).__name__))


def _modules_of(plain: Any, args: Sequence[Any]) -> dict[str, nn.Module]:
    """A function's modules are named after the variables that hold them."""
    if not inspect.isfunction(plain):
        return walk.modules(inplace.owner(plain))
    variables = dict(zip(plain.__code__.co_varnames, args, strict=False))
    with contextlib.suppress(ValueError):  # A variable of its closure has no value yet.
        free = inspect.getclosurevars(plain)
        variables |= {**free.globals, **free.nonlocals}
    return walk.modules(variables)


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map_leaves(item, function) for item in value)
    if type(value) is dict:
        return {key: map_leaves(item, function) for key, item in value.items()}
    return function(value)
