"""Readies one of transformers' tokenizers to be carried in a program."""

import json
from collections.abc import Sequence
from typing import Any

from vitrify import _core
from vitrify.errors import CompilationError

SAMPLES = (
    "The quick brown fox doesn't jump 1,234.5 times!",
    "  Déjà vu:\tnaïve CAFÉ\n\nx_y = f(2)  ",
    "Привет, 世界 🙂",
)


def carry(
    tokenizer: Any,
    longest: int | None = None,
    pads_fully: bool = False,
    first: Sequence[dict[str, Any]] = (),
) -> str:
    """Its `tokenizer.json`, set to cut texts to `longest`, and perhaps to pad them to that.

    The normalizers in `first` go ahead of its own.
    """
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TypeError(
            "a program can carry only one of transformers' fast tokenizers, as AutoTokenizer gives "
            f"for most models, and not {type(tokenizer).__name__}"
        )
    document = json.loads(tokenizer.backend_tokenizer.to_str())
    document |= {"truncation": None, "padding": None}
    _check(json.dumps(document), tokenizer)
    if first:
        steps = [*first, *filter(None, [document["normalizer"]])]
        document["normalizer"] = {"type": "Sequence", "normalizers": steps}
    if longest is not None:
        document["truncation"] = {
            "direction": tokenizer.truncation_side.title(),
            "max_length": longest,
            "strategy": "LongestFirst",
            "stride": 0,
        }
        document["padding"] = {
            "strategy": {"Fixed": longest} if pads_fully else "BatchLongest",
            "direction": tokenizer.padding_side.title(),
            "pad_to_multiple_of": None,
            "pad_id": tokenizer.pad_token_id or 0,
            "pad_type_id": 0,
            "pad_token": tokenizer.pad_token or "",
        }
    return json.dumps(document, ensure_ascii=False, separators=(",", ":"))


def _check(document: str, tokenizer: Any) -> None:
    """A tokenizer's class may do more than its file says."""
    name = type(tokenizer).__name__
    try:
        ours = _core.Tokenizer(document)
    except _core.Error as error:
        raise CompilationError(f"a program cannot carry this {name}: {error}") from None
    for text in SAMPLES:
        if (tokens := ours.encode(text, True)) != (expected := tokenizer(text).input_ids):
            raise CompilationError(
                f"a program cannot carry this {name}, which makes {expected} of {text!r}, where "
                f"its tokenizer.json gives {tokens}. Export the model alone, and pass it tokens."
            )
