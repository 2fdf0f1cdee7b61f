"""A sweep's rows as CSV, as a table and as a chart."""

import csv
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.table import Table

from vitrify.tools.reports.display import printable
from vitrify.tools.sweep.rows import Conditions, Row

COLUMNS = (
    *("ckpt_id", "batch_size", "fuse", "compile", "quantization", "sparsify", "memory", "time"),
    *("first_call_time", "error", "note"),
    *("least_time", "most_time", "device", "resolution", "steps", "prompt"),
)


def write_csv(model: str, conditions: Conditions, rows: Sequence[Row], path: Path) -> None:
    drawing = conditions.drawing
    common = {"ckpt_id": _as_text(model), "device": conditions.device, "steps": drawing.steps}
    common |= {"resolution": drawing.resolution, "prompt": _as_text(drawing.prompt or "")}
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, COLUMNS, extrasaction="ignore")
        writer.writeheader()
        for row in rows:
            cells = common | vars(row.setting) | {"note": _as_text(row.note)}
            if row.measured:
                cells |= vars(row.measured)
                cells["least_time"], cells["most_time"] = row.measured.spread or (None, None)
            writer.writerow(cells)


def _as_text(cell: str) -> str:
    """A spreadsheet would take a cell that starts in one of these ways for a formula."""
    return f"'{cell}" if cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def title(model: str, conditions: Conditions) -> str:
    return f"{model} on {conditions.device}: {conditions.drawing}".removesuffix(": ")


def table(rows: Sequence[Row]) -> Table:
    result = Table("setting", box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    for heading in ("memory,\nGB", "time,\nms", "spread,\nms", "first\ncall, s", "error"):
        result.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        cells = ["", "failed", "", "", ""]
        if found := row.measured:
            error = "" if found.error is None else f"{found.error:.1e}"
            spread = " to ".join(f"{seconds * 1e3:.2f}" for seconds in found.spread or ())
            times = f"{found.time * 1e3:.2f}", spread, f"{found.first_call_time:.1f}"
            cells = [f"{found.memory:.2f}", *times, error]
        result.add_row(str(row.setting), *cells)
    return result


def notes(rows: Sequence[Row]) -> list[str]:
    return [f"{row.setting}: {printable(row.note)}" for row in rows if row.note]


def chart_formats() -> list[str]:
    """Raises `ImportError` without matplotlib."""
    from matplotlib.backend_bases import FigureCanvasBase

    return sorted(FigureCanvasBase.get_supported_filetypes())


def draw(heading: str, rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.5 + 0.3 * len(rows)), layout="constrained")
    figure.suptitle(heading, parse_math=False, wrap=True)
    left, right = figure.subplots(1, 2, sharey=True)
    for row in rows:
        colour = "tab:blue" if row.setting.compile else "tab:gray"
        time = memory = below = above = 0.0
        if found := row.measured:
            seconds = found.time, *(found.spread or (found.time, found.time))
            time, least, most = (1e3 * each / row.setting.batch_size for each in seconds)
            memory, below, above = found.memory, time - least, most - time
        for axes, value, spread in ((left, time, [[below], [above]]), (right, memory, None)):
            bars = axes.barh([str(row.setting)], [value], xerr=spread, color=colour)
            axes.bar_label(bars, [f"{value:.3g}" if found else "failed"], padding=3)
    for axes, name in ((left, "time for each item and its spread, ms"), (right, "memory, GB")):
        axes.set_xlabel(name)
        axes.margins(x=0.15)
    left.invert_yaxis()
    figure.savefig(path)
