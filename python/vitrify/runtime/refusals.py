"""Tells the core's refusals of what a caller gave from its other errors."""

from types import TracebackType

from vitrify import _core
from vitrify.errors import InputError


class as_input_errors:
    """A context, which is a class because every call of a program enters it."""

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if kind is _core.Error:
            raise InputError(str(error)) from None
