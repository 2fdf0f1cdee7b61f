"""Python's side of generating text: reads a request, and gives the pieces of its answer."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from vitrify import _core
from vitrify.errors import InputError
from vitrify.runtime import arrays
from vitrify.runtime.refusals import as_input_errors

_ENDS = (None, "token", "stop", "length")

_OPTIONS: dict[str, tuple[Any, type]] = {
    "max_tokens": (Integral, int),
    "top_k": (Integral, int),
    "temperature": (Real, float),
    "top_p": (Real, float),
    "repetition_penalty": (Real, float),
    "chat": (bool, bool),
    "language": (str, str),
}
"""What each may be, and what the core takes."""


@dataclass(frozen=True)
class Piece:
    """One token of one row."""

    row: int
    """The position of its prompt in the batch."""
    token: int
    text: str
    """What it adds to the row's text, in whole characters, and so perhaps nothing yet."""
    end: str | None
    """Why the row has no more: "token" if the model has finished, "stop" or "length"."""


def as_seed(seed: object) -> int:
    if not isinstance(seed, Integral):
        raise InputError(f"a seed must be an integer, not {seed!r}")
    return int(seed) % 2**64


def as_texts(value: object, name: str) -> list[str]:
    texts: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    for text in texts:
        if not isinstance(text, str):
            raise InputError(
                f"'{name}' must be a string or a list of them, not {type(text).__name__}"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"'{name}' is not valid Unicode: {error.reason}") from None
    return texts


def _is_sound(given: object) -> bool:
    return isinstance(given, np.ndarray) or arrays.is_tensor(given)


def is_single(given: Any) -> bool:
    return bool(given.ndim == 1) if _is_sound(given) else isinstance(given, str)


def read_request(
    given: Any, options: Mapping[str, Any], threads: int
) -> tuple[_core.Request, object]:
    """Also gives what keeps the samples alive."""
    request, samples = _core.Request(), None
    request.threads = threads
    if _is_sound(given):
        # Readers of sound files give float64 unless they are told otherwise.
        is_double = isinstance(given, np.ndarray) and given.dtype == np.float64
        given = given.astype(np.float32) if is_double else given
        request.samples = samples = arrays.Operand(given, _core.DType.float32, "the sound").view
    else:
        request.prompts = as_texts(given, "prompt")
    for name, value in options.items():
        if name not in (known := [*_OPTIONS, "seed", "stop"]):
            nearest = difflib.get_close_matches(name, known, n=1)
            advice = f"did you mean {nearest[0]!r}?" if nearest else f"it has {', '.join(known)}"
            raise InputError(f"generating has no option {name!r}; {advice}")
        if value is not None:
            setattr(request, name, _read_option(name, value))
    return request, samples


def _read_option(name: str, value: Any) -> Any:
    if name in ("seed", "stop"):
        return as_seed(value) if name == "seed" else as_texts(value, name)
    kind, convert = _OPTIONS[name]
    if not isinstance(value, kind):
        raise InputError(f"{name} must be of the type {convert.__name__}, not {value!r}")
    if kind is str:
        return as_texts(value, name)[0]
    return convert(value if kind is bool else max(min(value, 2**62), -(2**62)))


def start(
    model: _core.Model, application: _core.Application, request: tuple[_core.Request, object]
) -> Iterator[Piece]:
    """Refuses a request at once, and not at the first piece."""
    with as_input_errors():
        return _pieces(_core.Generation(model, application, request[0]))


def _pieces(generation: _core.Generation) -> Iterator[Piece]:
    while True:
        with as_input_errors():
            pieces = generation.next()
        if not pieces:
            return
        yield from (Piece(each.row, each.token, each.text, _ENDS[each.end]) for each in pieces)


def collect(pieces: Iterable[Piece], is_one: bool) -> str | list[str]:
    rows: dict[int, str] = {}
    for piece in pieces:
        rows[piece.row] = rows.get(piece.row, "") + piece.text
    return rows[0] if is_one else list(rows.values())
