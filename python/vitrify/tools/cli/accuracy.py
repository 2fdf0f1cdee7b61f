"""Measures what each scheme does to a model's answers on your own data.

A language model gets its perplexity, a classifier its agreement with eager's labels, and any other
model the distance from eager's answers.
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from vitrify import options
from vitrify.tools.cli import UsageError, flags

_OWN = ("quantization", "calibration")
_FORMATS = {"perplexity": ".2f", "rise": "+.2%", "least_cosine": ".4f", "sqnr": ".1f"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the hub, a folder, or module:function")
    add(
        "data",
        metavar="DATA",
        help="a file or a folder of texts or pictures; or module:function, which gives samples",
    )
    add(
        "--quantization",
        dest="schemes",
        type=flags.list_of(flags.scheme),
        default="int8wo,int8dq",
        metavar="LIST",
        help="default: int8wo,int8dq",
    )
    add("--calibration", dest="samples", metavar="DATA", help="other data, to calibrate on")
    add("--crops", type=flags.count, default=1, help="samples to make of each picture; default: 1")
    add("--json", type=flags.new_file, metavar="FILE", help="also writes the figures")
    flags.add_options(parser, but=_OWN)


def run(arguments: argparse.Namespace) -> int:
    common = flags.read_options(arguments, but=_OWN)
    calibration = {"calibration": ()} if arguments.samples else {}
    for scheme in arguments.schemes:
        options.parse(common | calibration | {"quantization": scheme})
    for data in filter(None, (arguments.data, arguments.samples)):
        if arguments.json and arguments.json.resolve() == Path(data).resolve():
            raise UsageError(f"--json would replace the data set {data}")

    with Console(stderr=True).status("measuring"):
        rows = _measure(arguments, common)
    finite = [{key: _finite(value) for key, value in row.items()} for row in rows]
    if str(arguments.json) == "-":
        print(json.dumps(finite, indent=1))
        return 0
    Console().print(_table(rows))
    if arguments.json:
        arguments.json.write_text(json.dumps(finite, indent=1))
    return 0


def _finite(value: object) -> object:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _measure(arguments: argparse.Namespace, common: dict[str, Any]) -> list[dict[str, Any]]:
    from vitrify.tools.accuracy import scores, tasks

    task = tasks.task_for(arguments.model, arguments.crops)
    if arguments.samples:
        common = common | {"calibration": task.calibration(arguments.samples)}
    settings = {each or "none": common | {"quantization": each} for each in arguments.schemes}
    found = scores.compare(task, arguments.data, settings)
    return [{"scheme": name, **figures} for name, figures in found.items()]


def _table(rows: list[dict[str, Any]]) -> Table:
    names = [name for name in rows[0] if name not in ("scheme", "count")]
    table = Table("scheme", caption=f"of {rows[0]['count']:,} answers", box=None)
    for name in names:
        table.add_column(name.replace("_", " "), justify="right")
    for row in rows:
        table.add_row(row["scheme"], *(format(row[n], _FORMATS.get(n, ".1%")) for n in names))
    return table
