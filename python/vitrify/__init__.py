"""An inference compiler for PyTorch: `torch.compile(model, backend="vitrify")`.

Importing this package does not import PyTorch.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

from vitrify import moved
from vitrify._core import BadFile, DeviceError
from vitrify.errors import (
    AccuracyWarning,
    CompilationError,
    FallbackWarning,
    InputError,
    OptionError,
)
from vitrify.records import statistics
from vitrify.runtime.inputs import Input
from vitrify.runtime.program import Program, combine, load

if TYPE_CHECKING:
    from vitrify.frontend.inplace.entry_points import EntryPoint
    from vitrify.tools.reports.divergence import Divergence
    from vitrify.tools.reports.explanation import Explanation
    from vitrify.tools.reports.timings import Profile

__all__ = [
    "AccuracyWarning",
    "BadFile",
    "CompilationError",
    "DeviceError",
    "FallbackWarning",
    "Input",
    "InputError",
    "OptionError",
    "Program",
    "combine",
    "compile",
    "compiled_parts",
    "explain",
    "export",
    "export_application",
    "find_divergence",
    "load",
    "profile",
    "refresh",
    "register_decomposition",
    "restore",
    "statistics",
]

moved.install()

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Target = TypeVar("_Target")
_NOTHING: Any = object()


@overload
def compile(target: _Target, /, **options: Any) -> _Target: ...
@overload
def compile(**options: Any) -> Callable[[_Target], _Target]: ...
def compile(target: Any = _NOTHING, /, **options: Any) -> Any:
    """Compiles in place the modules inside any object, and returns that object.

    Each module compiles when it is first called with tensors. Given a function, returns a compiled
    one; given only options, returns a decorator.

    Args:
        target: A module, a pipeline, a predictor or any other object that holds modules; one of
            its methods; or a function.
        options: The backend's options; `mode`, `dynamic`, `fullgraph` and `guard_filter_fn`, as for
            `torch.compile`; and `regional`, which says whether repeated blocks are compiled on
            their own.

    Raises:
        OptionError: An option's name or value is not valid.
        TypeError: The target holds no module, or is a generator function or an `async` one.
    """
    from vitrify import collector

    with collector.paused():
        from vitrify.frontend.inplace import inplace

    settings = inplace.read_settings(options)
    if target is _NOTHING:
        return lambda target: inplace.compile(target, settings)
    return inplace.compile(target, settings)


def restore(target: _Target) -> _Target:
    """Undoes `compile`. Returns the same object, or for a function the original."""
    from vitrify.frontend.inplace import inplace

    restored: _Target = inplace.restore(target)
    return restored


def compiled_parts(target: object) -> "dict[str, EntryPoint]":
    """The methods inside an object that have run compiled, by paths such as "unet.forward"."""
    from vitrify.frontend.inplace import inplace

    return inplace.parts(target)


def export(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    **options: Any,
) -> Program:
    """Compiles `model(*args, **kwargs)` into a program that runs, and is saved, without PyTorch.

    It checks the program against eager, and leaves the model as it was.

    Args:
        model: A module, one of its methods, a function, an `ExportedProgram` or the path of a
            .pt2 file.
        args: Example arguments, in which an `Input` may stand for any tensor. Numbers, strings
            and None become constants.
        kwargs: The same, by name.
        dynamic_shapes: That of `torch.export`. It is how inputs share a size that varies.
        options: The backend's options, such as `quantization`.

    Raises:
        CompilationError: Something cannot be compiled, or the program differs from eager. It
            lists every obstacle.
        OptionError: An option's name or value is not valid.
    """
    from vitrify.frontend.export import driver, visiting

    return visiting.export_from_anywhere(
        lambda own: driver.export(model, args, kwargs, dynamic_shapes, own),
        (model, args, kwargs),
        options,
    )


def export_application(model: Any, beside: Any = None, /, **options: Any) -> Program:
    """Exports a whole use of a library's model, from text, sound or a picture to its answer.

    Args:
        model: A language model of transformers, Whisper, a `SentenceTransformer`, a pipeline of
            Stable Diffusion, SDXL or PixArt, one of torchvision's R-CNNs, or docTR's
            `OCRPredictor` or one of its models.
        beside: A language model's tokenizer, Whisper's processor, or for an R-CNN a picture of the
            size that the program will take.
        options: Those of `export`. A pipeline also takes `height`, `width`,
            `num_inference_steps`, `guidance_scale` and `max_sequence_length`, and a
            `SentenceTransformer` a `prompt` to put before each text. All are fixed in the file.

    Raises:
        CompilationError: A program cannot do all that this model does.
        TypeError: The model is of none of these kinds, or lacks what goes beside it.
    """
    from vitrify import applications
    from vitrify.frontend.export import visiting

    return visiting.export_from_anywhere(
        lambda own: applications.export(model, beside, own), (model, beside), options
    )


def explain(
    model: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None, **options: Any
) -> "Explanation":
    """Says what is compiled in `model(*args, **kwargs)`, what is not, and why.

    It takes whatever `compile` does and can be called, with the same options. It calls the model
    twice, and leaves it as it was.
    """
    from vitrify.tools.reports import explain

    return explain.explain(model, args, kwargs, options)


def profile(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    calls: int | None = None,
    **options: Any,
) -> "Profile":
    """Says where the time of a compiled call goes and what bounds it, beside eager's.

    It takes what `explain` does. It times `calls` calls of each kind, or a second's worth.
    """
    from vitrify.tools.reports import profile

    return profile.profile(model, args, kwargs, calls, options)


def find_divergence(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    tolerance: float | None = None,
    script: str | os.PathLike[str] | None = None,
    **options: Any,
) -> "Divergence | None":
    """Names the first operation or pass at which the compiled result leaves eager's, if it does.

    It takes what `explain` does. `tolerance` is the relative error that floats may have. A script
    that reproduces the difference is written to `script`, if that is given.
    """
    from vitrify.tools.reports import divergence

    return divergence.find_divergence(model, args, kwargs, tolerance, script, options)


def refresh(model: object) -> None:
    """Makes the next call prepare the weights of a module, or one tensor, again.

    Changes to weights are noticed without this, except for a write through a raw address or a
    DLPack view that was taken before the last call.
    """
    from vitrify.execution import weights

    weights.refresh(model)


def register_decomposition(operation: object) -> Callable[[_Function], _Function]:
    """Decorates a function that computes `operation` from operations that compile.

    `operation` is an entry of `torch.ops`, with or without its overload, or a function made by
    `torch.library.custom_op`. The function takes the same arguments, and may return
    `NotImplemented` for some of them. It applies to the graphs that are compiled from then on.
    """
    from vitrify.lowering import decompositions

    return decompositions.register(operation)
