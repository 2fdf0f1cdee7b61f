import dataclasses
import re
from pathlib import Path

import pytest
from manual import pages

import vitrify
from vitrify import _core
from vitrify.options import Options

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
# test_guides.py and test_generated.py run these, which take no name for granted.
SELF_CONTAINED = {
    ROOT / "docs/index.md",
    ROOT / "docs/architecture.md",
    *ROOT.glob("docs/guides/*"),
}
# These time their calls, for a second or more each.
SLOW = {"reports.md", "troubleshooting.md"}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name in SLOW))
        for page in PAGES
        if pages.read_blocks(page) and page not in SELF_CONTAINED
    ],
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.name == "deployment.md":
        shapes = {"min_shape": (1, 3, 224, 224), "max_shape": (8, 3, 224, 224)}
        images = vitrify.Input(opt_shape=(2, 3, 224, 224), **shapes)
        vitrify.export(pages.Model().eval(), (images,)).save("model.vitrify")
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


def test_every_pass_and_scheme_is_on_its_page():
    schemes = [scheme.name for scheme in _core.schemes()]
    for page, names in (("options.md", _core.optional_passes()), ("quantization.md", schemes)):
        text = (ROOT / "docs" / page).read_text()
        assert [name for name in names if f"`{name}`" not in text] == []


def test_every_source_file_that_is_named_exists():
    tops = ("benchmarks", "examples", "include", "python", "scripts", "src", "tests")
    files = "".join(f"/{path.relative_to(ROOT)}\n" for x in tops for path in (ROOT / x).rglob("*"))
    missing = [
        f"{page.name}: {name}"
        for page in PAGES
        for name in re.findall(r"`([\w/]+/\w+\.(?:py|cpp|h|sh))`", prose(page))
        if f"/{name}\n" not in files
    ]
    assert missing == []


def test_each_line_that_a_recipe_quotes_is_in_the_source():
    """A whole function is an example, and quotes nothing."""
    paths = [*ROOT.glob("src/**/*.cpp"), *ROOT.glob("tests/cpp/**/*.cpp")]
    source = "".join(path.read_text() for path in paths)
    blocks = re.findall(r"```cpp\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL)
    lines = [x.strip() for block in blocks if "namespace" not in block for x in block.split("\n")]
    quoted = [line for line in lines if line and not line.startswith("//")]
    assert quoted and [line for line in quoted if line not in source] == []
