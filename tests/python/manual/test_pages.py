import dataclasses
import re
from pathlib import Path

import pytest
from manual import pages

import vitrify
from vitrify.options import Options

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# These time their calls, for a second or more each.
SLOW = {"reports.md", "troubleshooting.md"}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name in SLOW))
        for page in PAGES
        if pages.read_blocks(page)
    ],
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages.run(page)


@pytest.mark.parametrize(
    ("example", "error"),
    [
        ("vitrify.compile(model, frozen=True)", vitrify.OptionError),
        ("vitrify.compile(model, torch_executed_ops=['aten.relu'])(x)", AssertionError),
    ],
)
@pytest.mark.filterwarnings("ignore::vitrify.FallbackWarning")
def test_a_stale_example_fails(example, error, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```python\n{example}\n```\n")
    with pytest.raises(error):
        pages.run(page)


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken, "\n".join(broken)


def test_every_option_is_on_its_page():
    text = (ROOT / "docs/options.md").read_text()
    assert [f.name for f in dataclasses.fields(Options) if f"`{f.name}`" not in text] == []
