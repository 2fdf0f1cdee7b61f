"""What `make pages` writes is up to date, and says what its sources do."""

import re

import pytest

from scripts.docs import api, regions, speed, stages
from scripts.docs.regions import ROOT

ADVICE = "run `make pages`, and see that the text around what it wrote still holds"


@pytest.mark.parametrize("part", [api, speed], ids=lambda part: part.__name__)
def test_a_page_is_as_its_sources_say(part):
    assert list(regions.stale(part.describe())) == [], ADVICE


@pytest.mark.skipif(not stages.has_avx2(), reason="the dumps are of AVX2")
def test_the_dumps_are_the_compilers():
    stale = {name for _, name in regions.stale(stages.describe())}
    if "versions" in stale:
        stale -= stages.FOLLOW_VERSIONS
    assert stale == set(), ADVICE


def test_a_region_is_replaced_and_the_rest_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(regions, "ROOT", tmp_path)
    page = "before\n<!-- generated: table -->\n\n{}\n\n<!-- end -->\nafter\n"
    (tmp_path / "page.md").write_text(page.format("old"))
    wanted = {("page.md", "table"): "new"}
    assert regions.stale(wanted) == wanted
    regions.write(wanted)
    assert (tmp_path / "page.md").read_text() == page.format("new")
    assert not regions.stale(wanted)


def test_the_reference_has_every_function_of_the_c_header():
    functions = set(
        re.findall(r"(vitrify_\w+)\(", (ROOT / "include/vitrify/vitrify.h").read_text())
    )
    headings = "".join(re.findall(r"^### .*", regions.read("docs/api/c.md", "c"), re.MULTILINE))
    assert len(functions) > 20
    assert [name for name in functions if f"`{name}`" not in headings] == []


@pytest.mark.parametrize(
    ("unit", "ours", "theirs", "ratio"),
    [("s", "1.001", "1", "0.99"), ("s", "1", "12.9", "12"), ("tokens/s", "199", "100", "1.9")],
)
def test_a_ratio_is_never_rounded_up(unit, ours, theirs, ratio):
    assert speed.Result("", "", "", "", "", unit, ours, "peer", theirs, "").ratio == ratio


def test_the_readme_has_the_worst_result():
    results = [result for each in speed.read().values() for result in each if result.gain]
    worst = min(results, key=lambda result: result.gain)
    assert f"**{worst.ratio}**" in regions.read("README.md", "speed")


def test_the_chart_has_the_tables_figures():
    texts = re.findall(r">([^<]+)</text>", (ROOT / "docs/speed.svg").read_text())
    own = (result for result in speed.read()["avx512"] if result.measure == "A call in float32")
    bars = [(x.row.strip("`"), f"{x.ratio}x {x.peer}") for x in own if x.row.startswith("`")]
    assert texts[2:-1] == [text for bar in bars for text in bar]
