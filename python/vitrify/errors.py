"""What Vitrify raises, and warns of."""

from collections.abc import Mapping


class OptionError(ValueError):
    """An option's name or value is not valid."""


class InputError(TypeError, ValueError):
    """A program cannot take what it was given. Nothing has run, and nothing has changed."""


class CompilationError(RuntimeError):
    """Something cannot be exported, or cannot be compiled under `require_full_compilation`."""


class FallbackWarning(UserWarning):
    """Some of a model, or all of it, runs in PyTorch."""


class AccuracyWarning(UserWarning):
    """An option costs more accuracy than its user may expect, or cannot do just what was asked."""


class Declined(Exception):
    """A whole graph is better left to PyTorch, for the reason given. Never reaches the user."""


class Fault(Exception):
    """The core failed to compile an operation. Never reaches the user."""

    def __init__(self, message: str, location: str) -> None:
        super().__init__(message)
        self.location = location


class Misdescribed(RuntimeError):
    """An operation of PyTorch's gave another shape or dtype than it did when it was traced."""


def summarise(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def check_call(args: object, kwargs: object) -> None:
    """For a function that is given a model's arguments as two of its own."""
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, such as (x,), not a {type(args).__name__}")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a dict or None, not a {type(kwargs).__name__}")
