"""A region is the text of a page between `<!-- generated: NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

ROOT = Path(__file__).resolve().parents[2]

Regions: TypeAlias = Mapping[tuple[str, str], str]
"""The text of each, by its page's path from the root and its name."""


def _find(page: str, text: str, name: str) -> re.Match[str]:
    found = re.search(rf"<!-- generated: {re.escape(name)} -->\n(.*?)<!-- end -->", text, re.DOTALL)
    if found is None:
        raise LookupError(f"{page} has no <!-- generated: {name} --> with an <!-- end --> after it")
    return found


def read(page: str, name: str) -> str:
    return _find(page, (ROOT / page).read_text("utf-8"), name)[1].strip("\n")


def stale(regions: Regions) -> Regions:
    """Those for which the pages hold another text."""
    return {place: text for place, text in regions.items() if read(*place) != text}


def write(regions: Regions) -> None:
    for (page, name), region in regions.items():
        text = (ROOT / page).read_text("utf-8")
        start, end = _find(page, text, name).span(1)
        (ROOT / page).write_text(f"{text[:start]}\n{region}\n\n{text[end:]}", "utf-8")


def fenced(language: str, text: str) -> str:
    return f"```{language}\n{text}\n```"
