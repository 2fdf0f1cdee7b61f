"""Lays a report out as text, as HTML and as JSON. Names from the model stay text in each."""

import abc
import dataclasses
import html
import io
import json
import math
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import rich.box
import rich.console
import rich.table
from rich.text import Text

SHOWN_ROWS = 20
"""Of a long table, in a terminal or a notebook."""

_COLUMNS = 120
"""The width of the text if there is no terminal to ask."""

STYLE = """
.vitrify table { border-collapse: collapse; margin-bottom: 1em; font-size: 13px }
.vitrify th, .vitrify td { padding: 3px 10px; text-align: left; vertical-align: top;
  border-bottom: 1px solid #8884; white-space: pre-wrap }
.vitrify .number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.vitrify th { white-space: nowrap }
.vitrify dt { font-weight: 600; margin-top: .6em }
.vitrify dd { margin-left: 1.5em }
"""


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[str]
    """One that starts with ">" heads a column of numbers."""
    rows: Sequence[Sequence[str]]
    limit: int | None = None
    """How many rows are shown before the rest is asked for."""


@dataclass(frozen=True)
class Entries:
    """Each entry is a heading, and then lines too long for a table."""

    title: str
    entries: Sequence[Sequence[str]]


Block = str | Table | Entries


class Report(abc.ABC):
    """A dataclass that prints in a terminal and in a notebook."""

    @abc.abstractmethod
    def blocks(self) -> Iterable[Block]: ...

    def to_json(self) -> str:
        return json.dumps(_plain(self), indent=1, allow_nan=False)

    def to_text(self, whole: bool = False) -> str:
        """With `whole`, no table is cut short."""
        width = shutil.get_terminal_size((_COLUMNS, 0)).columns
        text = io.StringIO()
        console = rich.console.Console(
            file=text, width=width, color_system=None, force_jupyter=False
        )
        for block in filter(_has_content, self.blocks()):
            for piece in _for_terminal(block, whole):
                console.print(piece, soft_wrap=isinstance(piece, Text))
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return f'<div class="vitrify"><style>{STYLE}</style>{to_html(self.blocks())}</div>'


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def escape(text: str) -> str:
    """A notebook would read what lies between dollars as a formula."""
    return html.escape(printable(text)).replace("$", "&#36;")


def _breakable(text: str) -> str:
    """HTML in which a long path may wrap."""
    return re.sub(r"\.(?=[^\W\d])", ".<wbr>", escape(text))


def _has_content(block: Block) -> bool:
    if isinstance(block, Table):
        return bool(block.rows)
    return bool(block if isinstance(block, str) else block.entries)


def _for_terminal(block: Block, whole: bool) -> Iterator[rich.console.RenderableType]:
    if isinstance(block, str):
        yield Text(printable(block))
        return
    yield Text(f"\n{printable(block.title)}")
    if isinstance(block, Entries):
        for heading, *lines in block.entries:
            yield Text("\n    ".join([f"  {printable(heading)}", *map(printable, lines)]))
        return
    table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
    for header in block.headers:
        is_number = header.startswith(">")
        table.add_column(
            Text(header.removeprefix(">")),
            justify="right" if is_number else "left",
            no_wrap=is_number,
            overflow="fold",
        )
    rows = block.rows if whole else block.rows[: block.limit]
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    yield table
    if len(rows) < len(block.rows):
        yield Text(f" and {len(block.rows) - len(rows)} more")


def to_html(blocks: Iterable[Block]) -> str:
    return "\n".join(map(_as_html, filter(_has_content, blocks)))


def _as_html(block: Block) -> str:
    if isinstance(block, str):
        return f"<p>{escape(block)}</p>"
    title = f"<h3>{escape(block.title)}</h3>"
    if isinstance(block, Entries):
        items = (
            f"<dt>{escape(heading)}</dt>" + "".join(f"<dd>{escape(line)}</dd>" for line in lines)
            for heading, *lines in block.entries
        )
        return f"{title}<dl>{''.join(items)}</dl>"
    classes = [' class="number"' if header.startswith(">") else "" for header in block.headers]

    def row(tag: str, cells: Iterable[str]) -> str:
        pairs = zip(classes, map(_breakable, cells), strict=True)
        return f"<tr>{''.join(f'<{tag}{kind}>{text}</{tag}>' for kind, text in pairs)}</tr>"

    def table(rows: Sequence[Sequence[str]]) -> str:
        head = row("th", (header.removeprefix(">") for header in block.headers))
        return f"<table>{head}{''.join(row('td', cells) for cells in rows)}</table>"

    shown = block.rows[: block.limit]
    if not (rest := block.rows[len(shown) :]):
        return title + table(shown)
    return (
        f"{title}{table(shown)}<details><summary>{len(rest)} more</summary>{table(rest)}</details>"
    )


def _plain(value: Any) -> Any:
    """Leaves out private fields. JSON has no infinity, so that becomes a string."""
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        return {name: _plain(getattr(value, name)) for name in names if not name.startswith("_")}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if isinstance(value, int | float | str | None) else str(value)


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{figure(seconds / size)} {unit}"
    return f"{figure(seconds * 1e6)} µs"


def memory(size: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{figure(size / factor)} {unit}"
    return f"{size:.0f} B"


def figure(number: float) -> str:
    """About three digits, and never an exponent."""
    return f"{number:.{0 if number >= 100 or not number else 1 if number >= 10 else 2}f}"


def percent(share: float) -> str:
    """Nothing short of the whole is rounded up to it."""
    return f"{min(share, 0.999):.1%}" if 0.99 < share < 1 else f"{share:.0%}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
