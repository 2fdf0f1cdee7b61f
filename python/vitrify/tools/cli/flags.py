"""Flags that several subcommands share. Each field of `Options` is one, so no list repeats them."""

import argparse
import ast
import dataclasses
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

from vitrify import options
from vitrify.errors import OptionError
from vitrify.tools.reports.display import Report

_Item = TypeVar("_Item")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def list_of(read: Callable[[str], _Item]) -> Callable[[str], list[_Item]]:
    return lambda text: list(dict.fromkeys(map(read, text.split(","))))


def scheme(text: str) -> str | None:
    if text.lower() == "none":
        return None
    try:
        options.parse({"quantization": text, "calibration": []})
    except OptionError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return text


def new_file(text: str) -> Path:
    """Fails now, rather than after minutes of work."""
    path = Path(text)
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"cannot write {path}: it is a folder")
    if text != "-" and not path.exists():
        _try_writing(path, path.parent)
    return path


def new_folder(text: str) -> Path:
    """It need not exist yet."""
    path = Path(text)
    _try_writing(path, next(folder for folder in (path, *path.parents) if folder.exists()))
    return path


def _try_writing(path: Path, folder: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot write {path}: {error.strerror}") from error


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
        elif field.name == "calibration":
            manner = {"action": "store_const", "const": (), "help": "on the example inputs"}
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


def calibrated(
    given: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Fills in what `--calibration` asked for, once the example is loaded."""
    if "calibration" not in given:
        return given
    return given | {"calibration": lambda model: model(*args, **kwargs)}


def add_model(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `models.load`, as `model` and `batch`."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a name on the Hugging Face hub or a folder, of transformers, timm or diffusers; or "
        "module:function, where the function returns (model, args) or (model, args, kwargs)",
    )
    parser.add_argument("--batch", type=count, default=1, help="multiplies the example's batch")


def add_outputs(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `show` reads."""
    parser.add_argument("--all", action="store_true", help="cuts no table short")
    parser.add_argument(
        "--json", type=new_file, metavar="FILE", help="writes the report; - prints only that"
    )


def show(report: Report, arguments: argparse.Namespace) -> None:
    if arguments.json == Path("-"):
        print(report.to_json())
        return
    print(report.to_text(whole=arguments.all))
    if arguments.json:
        arguments.json.write_text(report.to_json())
