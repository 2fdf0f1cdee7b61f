"""A sweep's rows as CSV, as a table and as a chart."""

import csv
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from vitrify.tools.sweep.rows import Row

COLUMNS = (
    *("ckpt_id", "batch_size", "fuse", "compile", "quantization", "sparsify", "memory", "time"),
    *("first_call_time", "error", "note"),
)


def write_csv(model: str, rows: Sequence[Row], path: Path) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS)
        writer.writeheader()
        for row in rows:
            measured = dataclasses.asdict(row.measured) if row.measured else {}
            setting = dataclasses.asdict(row.setting)
            texts = {"ckpt_id": _as_text(model), "note": _as_text(row.note)}
            writer.writerow({**setting, **measured, **texts})


def _as_text(cell: str) -> str:
    """A spreadsheet would take a cell that starts in one of these ways for a formula."""
    return f"'{cell}" if cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def table(model: str, rows: Sequence[Row]) -> Table:
    result = Table("setting", title=Text(model), box=box.SIMPLE_HEAD)
    for heading in ("memory, GB", "time, ms", "first call, s", "error"):
        result.add_column(heading, justify="right")
    has_notes = any(row.note for row in rows)
    if has_notes:
        result.add_column("note", overflow="fold")
    for row in rows:
        cells = ["", "failed", "", ""]
        if found := row.measured:
            error = "" if found.error is None else f"{found.error:.1e}"
            times = f"{found.time * 1e3:.2f}", f"{found.first_call_time:.1f}"
            cells = [f"{found.memory:.2f}", *times, error]
        result.add_row(str(row.setting), *cells, *([Text(row.note)] if has_notes else []))
    return result


def chart_formats() -> list[str]:
    """Raises `ImportError` without matplotlib."""
    from matplotlib.backend_bases import FigureCanvasBase

    return sorted(FigureCanvasBase.get_supported_filetypes())


def draw(model: str, rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.5 + 0.3 * len(rows)), layout="constrained")
    figure.suptitle(model, parse_math=False)
    labels = [str(row.setting) for row in rows]
    colours = ["tab:blue" if row.setting.compile else "tab:gray" for row in rows]
    panels = {
        "time for each item, ms": [
            row.measured and 1e3 * row.measured.time / row.setting.batch_size for row in rows
        ],
        "memory, GB": [row.measured and row.measured.memory for row in rows],
    }
    left, right = figure.subplots(1, 2, sharey=True)
    for axes, (title, values) in zip((left, right), panels.items(), strict=True):
        bars = axes.barh(labels, [value or 0 for value in values], color=colours)
        axes.bar_label(bars, [f"{value:.3g}" if value else "failed" for value in values], padding=3)
        axes.set_xlabel(title)
        axes.margins(x=0.15)
    left.invert_yaxis()
    figure.savefig(path)
