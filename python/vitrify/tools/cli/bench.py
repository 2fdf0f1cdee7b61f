"""Times a model under each combination of settings, and recommends one.

Each run has a process of its own. The exit status is 1 if every run fails.
"""

import argparse
import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from vitrify import options
from vitrify.tools.cli import UsageError, flags
from vitrify.tools.sweep import output, processes, rows
from vitrify.tools.sweep.rows import Row, Setting

_NOT_COMMON = ("quantization", "sparsify", "calibration")
_ANSWERS = {"yes": True, "true": True, "no": False, "false": False}


def _answer(text: str) -> bool:
    if text.lower() not in _ANSWERS:
        raise argparse.ArgumentTypeError(f"{text!r} is neither yes nor no")
    return _ANSWERS[text.lower()]


def _seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return float(text)


def _chart(text: str) -> Path:
    path = flags.new_file(text)
    try:
        formats = output.chart_formats()
    except ImportError as error:
        raise argparse.ArgumentTypeError(
            "needs matplotlib: pip install 'vitrify[chart]'"
        ) from error
    if path.suffix[1:].lower() not in formats:
        raise argparse.ArgumentTypeError(f"the name must end in one of {', '.join(formats)}")
    return path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a name on the hub, a folder, or module:function"
    )
    swept = parser.add_argument_group("settings", "each is a list, such as 1,4,8 or no,yes")
    for flag, dest, read, default, meaning in (
        ("--batch-size", "batch_sizes", flags.count, "1", "multiplies the example's batch"),
        ("--compile", "compile", _answer, "no,yes", "whether to compile"),
        ("--fuse", "fuse", _answer, "yes", "whether to join projections, such as Q, K and V"),
        ("--quantization", "schemes", flags.scheme, "none,int8wo,int8dq", "schemes"),
        ("--sparsify", "sparsity", _answer, "no", "whether to prune to 2:4"),
    ):
        text = f"{meaning}; default: {default}"
        swept.add_argument(
            flag, dest=dest, type=flags.list_of(read), default=default, metavar="LIST", help=text
        )
    add = parser.add_argument
    add(
        "--csv",
        type=flags.new_file,
        metavar="FILE",
        help="default: a new bench.csv, bench-2.csv...",
    )
    add("--chart", type=_chart, metavar="FILE", help="also draws a chart, as .png, .svg or .pdf")
    add("--seconds", type=_seconds, default=2.0, help="of timed calls in each run; default: 2")
    add("--timeout", type=_seconds, default=3600.0, help="seconds for each run; default: 3600")
    flags.add_options(parser, but=_NOT_COMMON)


def run(arguments: argparse.Namespace) -> int:
    common = flags.read_options(arguments, but=_NOT_COMMON)
    lists = arguments.compile, arguments.fuse, arguments.schemes, arguments.sparsity
    settings = rows.grid(arguments.batch_sizes, *lists)

    if is_ours := arguments.csv is None:
        arguments.csv = _claim_csv()
    try:
        found = _sweep(arguments, settings, common)
    finally:
        if is_ours and not arguments.csv.stat().st_size:
            arguments.csv.unlink()
    Console().print(output.table(arguments.model, found))
    if arguments.chart:
        output.draw(arguments.model, found, arguments.chart)
    print("Written to", " and ".join(str(f) for f in (arguments.csv, arguments.chart) if f))
    print(rows.recommend(found, common, options.parse(common).min_sqnr))
    return 0 if any(row.measured for row in found) else 1


def _claim_csv() -> Path:
    """Makes the file, so that another sweep in this folder takes the next."""
    for number in itertools.count(1):
        path = Path("bench.csv" if number == 1 else f"bench-{number}.csv")
        try:
            path.touch(exist_ok=False)
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from error
    return path


def _sweep(
    arguments: argparse.Namespace, settings: Sequence[Setting], common: dict[str, Any]
) -> list[Row]:
    # Eager gives the answer to compare with, so it runs even where it is not to be shown.
    runs = dict.fromkeys(each for s in settings for each in (Setting(s.batch_size), s))
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    found = []
    with (
        tempfile.TemporaryDirectory(prefix="vitrify-bench-") as folder,
        Progress(*columns, console=Console(stderr=True), transient=True) as progress,
    ):
        task = progress.add_task("", total=len(runs))
        for setting in runs:
            progress.update(task, description=str(setting))
            reference = Path(folder, f"reference-{setting.batch_size}")
            request = processes.Request(
                arguments.model, setting, common, arguments.seconds, reference
            )
            row = processes.run(request, arguments.timeout)
            if setting in settings:
                found.append(row)
                # As they come, so that an interrupted sweep keeps what it has measured.
                output.write_csv(arguments.model, found, arguments.csv)
            progress.advance(task)
    return found
