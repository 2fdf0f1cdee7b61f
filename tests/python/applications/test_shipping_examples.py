import runpy
import sys

import pytest
from shipped import ROOT

from tests.python.pipelines import seeded_pipelines


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("chatbot", "lass"),
        ("transcriber", "walk to the market"),
        ("embedder", "Sand melts"),
        ("painter pipeline --steps 2", "picture.png"),
        ("detector --seeded", "boxes"),
    ],
)
def test_an_example_runs(command, printed, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    seeded_pipelines.sdxl().save_pretrained("pipeline")
    name, *arguments = command.split()
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(ROOT / f"examples/ship/{name}.py"))
    assert printed in capsys.readouterr().out
