"""An inference compiler for PyTorch: `torch.compile(model, backend="vitrify")`.

Importing this package does not import PyTorch.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from vitrify.errors import CompilationError, FallbackWarning, OptionError
from vitrify.records import statistics

__all__ = [
    "CompilationError",
    "FallbackWarning",
    "OptionError",
    "refresh",
    "register_decomposition",
    "statistics",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def refresh(model: object) -> None:
    """Makes the next call prepare the weights of a module, or one tensor, again.

    Changes to weights are noticed without this, except for an edit of a few elements of a large
    tensor that PyTorch does not count, such as one through `.data`.
    """
    from vitrify import weights

    weights.refresh(model)


def register_decomposition(operation: object) -> Callable[[_Function], _Function]:
    """Decorates a function that computes `operation` from operations that compile.

    `operation` is an entry of `torch.ops`, with or without its overload, or a function made by
    `torch.library.custom_op`. The function takes the same arguments, and may return
    `NotImplemented` for some of them. It applies to the graphs that are compiled from then on.
    """
    from vitrify import decompositions

    return decompositions.register(operation)
