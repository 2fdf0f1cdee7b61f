"""Flags that several subcommands share. Each field of `Options` is one, so no list repeats them."""

import argparse
import ast
import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any

from vitrify import options


def count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _names(text: str) -> list[str]:
    return [name for name in text.split(",") if name]


def add_options(parser: argparse.ArgumentParser, but: Collection[str] = ()) -> None:
    """Adds `--min-block-size 3`, `--no-freeze`, `--disabled-passes fuse,winograd` and the rest."""
    group = parser.add_argument_group("compiler options", "as for torch.compile(options={...})")
    for field in dataclasses.fields(options.Options):
        if field.name in but:
            continue
        manner: dict[str, Any]
        if field.type is bool:
            manner = {"action": argparse.BooleanOptionalAction}
        elif field.type == bool | Path:
            manner = {"nargs": "?", "const": True, "metavar": "FOLDER"}
        elif isinstance(field.default, tuple | frozenset):
            manner = {"type": _names, "metavar": "A,B"}
        else:
            manner = {"type": _literal, "metavar": "VALUE"}
        group.add_argument(f"--{field.name.replace('_', '-')}", default=argparse.SUPPRESS, **manner)


def read_options(arguments: argparse.Namespace, but: Collection[str] = ()) -> dict[str, Any]:
    """The options that were given. Raises `OptionError` now, before any model is loaded."""
    names = {field.name for field in dataclasses.fields(options.Options)}.difference(but)
    given = {name: value for name, value in vars(arguments).items() if name in names}
    options.parse(given)
    return given


def add_model(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `models.load`, as `model` and `batch`."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a name on the Hugging Face hub or a folder, of transformers, timm or diffusers; or "
        "module:function, where the function returns (model, args) or (model, args, kwargs)",
    )
    parser.add_argument("--batch", type=count, default=1, help="multiplies the example's batch")
