"""Times a model under each combination of settings, and recommends one.

Each setting has a process of its own, and they are timed in turn, in several rounds. A setting is
recommended over a plainer one only if it is faster by more than the rounds' spread.
The exit status is 1 if every run fails.
"""

import argparse
import itertools
import re
from pathlib import Path

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

from vitrify import options
from vitrify.tools.cli import UsageError, flags
from vitrify.tools.cli.drawing import Drawing
from vitrify.tools.sweep import output, rows, verdict
from vitrify.tools.sweep.schedule import Schedule, Sweep

_ROUNDS, _FEWEST_ROUNDS = 5, 3
"""By chance, one of two equal settings wins every comparison of rounds once in 252, or in 20."""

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


def _rounds(text: str) -> int:
    if flags.count(text) < _FEWEST_ROUNDS:
        raise argparse.ArgumentTypeError(f"a spread needs at least {_FEWEST_ROUNDS} rounds")
    return int(text)


def _device(text: str) -> str:
    if not re.fullmatch("cpu|cuda(:[0-9]+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is none of cpu, cuda and cuda:N")
    return text


def _resolution(text: str) -> tuple[int, int]:
    if not (sides := re.fullmatch("([1-9][0-9]*)(?:x([1-9][0-9]*))?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is no size such as 512 or 768x512")
    return int(sides[1]), int(sides[2] or sides[1])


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
    add = parser.add_argument_group("for a pipeline").add_argument
    add("--resolution", type=_resolution, metavar="WxH", help="or one side; default: its own")
    add("--steps", type=flags.count, help="of denoising; default: 4, or the function's")
    add("--prompt", help="default: one about a cup of coffee, or the function's")
    add = parser.add_argument
    add("--device", type=_device, default="cpu", help="cpu, cuda or cuda:N; default: cpu")
    add(
        "--csv",
        type=flags.new_file,
        metavar="FILE",
        help="default: a new bench.csv, bench-2.csv...",
    )
    add("--chart", type=_chart, metavar="FILE", help="also draws a chart, as .png, .svg or .pdf")
    add("--rounds", type=_rounds, default=_ROUNDS, help="default: %(default)s")
    add("--seconds", type=_seconds, default=2.0, help="of timed calls for each setting; default: 2")
    add("--timeout", type=_seconds, default=3600.0, help="seconds for each step; default: 3600")
    flags.add_options(parser, but=_NOT_COMMON)


def run(arguments: argparse.Namespace) -> int:
    common = flags.read_options(arguments, but=_NOT_COMMON)
    lists = arguments.compile, arguments.fuse, arguments.schemes, arguments.sparsity
    width, height = arguments.resolution or (None, None)
    drawing = Drawing(width, height, arguments.steps, arguments.prompt)
    sweep = Sweep(
        rows.Subject(arguments.model, arguments.device, drawing, common),
        rows.grid(arguments.batch_sizes, *lists),
        Schedule(arguments.rounds, arguments.seconds, arguments.timeout),
    )

    if is_ours := arguments.csv is None:
        arguments.csv = _claim_csv()
    try:
        _run(sweep, arguments.model, arguments.csv)
    finally:
        if is_ours and not arguments.csv.stat().st_size:
            arguments.csv.unlink()
    print(title := output.title(arguments.model, sweep.conditions))
    Console().print(output.table(sweep.rows))
    for note in output.notes(sweep.rows):
        print(note)
    if arguments.chart:
        output.draw(title, sweep.rows, arguments.chart)
    print("Written to", " and ".join(str(f) for f in (arguments.csv, arguments.chart) if f))
    print(verdict.recommend(sweep.rows, common, options.parse(common).min_sqnr))
    return 0 if any(row.measured for row in sweep.rows) else 1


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


def _run(sweep: Sweep, model: str, csv: Path) -> None:
    def save() -> None:
        if sweep.rows:
            output.write_csv(model, sweep.conditions, sweep.rows, csv)

    def announce(step: str) -> None:
        progress.update(task, description=step)
        save()  # So that an interrupted sweep keeps what it has measured.

    columns = SpinnerColumn(), TimeElapsedColumn(), "{task.description}"
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("")
        sweep.run(announce)
    save()
