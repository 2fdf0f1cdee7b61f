"""The files in tests/formats stay for good, and must always open and give eager's answers."""

import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from safetensors import safe_open
from safetensors.numpy import load_file

import vitrify

ROOT = Path(__file__).parents[3]
SAMPLES = sorted((ROOT / "tests" / "formats").glob("*/*.vitrify"))
each_sample = pytest.mark.parametrize("path", SAMPLES, ids=lambda p: f"{p.parent.name}/{p.stem}")


PICKLES = ROOT / "tests" / "formats" / "pickles"


def check_answers(program, path):
    inputs = load_file(path.with_suffix(".inputs.safetensors"))
    expected = load_file(path.with_suffix(".outputs.safetensors"))
    outputs = program.seed(0).run(*(inputs[port.name] for port in program.inputs))
    assert {port.name for port in program.outputs} == expected.keys()
    for port, output in zip(program.outputs, outputs, strict=True):
        eager = expected[port.name]
        assert (output.shape, output.dtype) == (eager.shape, eager.dtype)
        np.testing.assert_allclose(output, eager, rtol=1e-5, atol=1e-5)


def metadata(path):
    with safe_open(path, "np") as file:
        return file.metadata()


@each_sample
def test_an_old_file_gives_eagers_answers_and_saves_whole(path, tmp_path):
    program = vitrify.load(path)
    program.save(tmp_path / "again.vitrify")
    check_answers(program, path)
    check_answers(vitrify.load(tmp_path / "again.vitrify"), path)


def test_an_old_file_keeps_its_structure_and_its_encoders():
    folder = ROOT / "tests" / "formats" / "1"
    result = vitrify.load(folder / "vision.vitrify")(images=np.ones((1, 3, 8, 8), np.float32))
    assert list(result) == ["scores", "best"]

    program = vitrify.load(folder / "quantized.vitrify")
    weight = np.tile(np.arange(16, dtype=np.float32), (7, 6))
    program.refit({"int4.weight": weight, "int4.bias": np.zeros(7, np.float32)})
    x = np.ones((2, 96), np.float32)
    np.testing.assert_allclose(program(x)[0], x @ weight.T, rtol=1e-6)


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/formats/*/applications/*.vitrify")))
def test_an_old_application_generates_its_text(path):
    stored = json.loads(path.with_suffix(".json").read_text())
    assert vitrify.load(path).generate(stored["prompt"], max_tokens=8) == stored["text"]


def test_the_samples_hold_every_operation_that_the_format_lists():
    text = (ROOT / "docs" / "file-format.md").read_text()
    table = text[text.index("| `op` |") : text.index("### Functions")]
    listed = set(re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)) - {"op"}
    programs = "".join(metadata(path)["program"] for path in SAMPLES)
    assert set(re.findall(r'"op":"(\w+)"', programs)) == listed


@each_sample
def test_the_checksums_are_as_the_format_says(path):
    data, stated = path.read_bytes(), metadata(path)
    end = 8 + int.from_bytes(data[:8], "little")
    blank = re.sub(rb'(?<="header_checksum":").{32}', b"0" * 32, data[:end], count=1)
    assert xxhash.xxh3_128_hexdigest(blank) == stated["header_checksum"]

    entries = json.loads(data[8:end])
    del entries["__metadata__"]
    assert json.loads(stated["tensor_checksums"]) == {
        name: xxhash.xxh3_128_hexdigest(data[end:][slice(*entry["data_offsets"])])
        for name, entry in entries.items()
    }


@pytest.mark.filterwarnings("ignore::vitrify.AccuracyWarning")
@pytest.mark.parametrize(
    "path", sorted(PICKLES.glob("*/*.pickle")), ids=lambda p: f"{p.parent.name}/{p.stem}"
)
def test_an_old_pickle_runs_compiled_and_pickles_again(path, no_gradients):
    first = pickle.loads(path.read_bytes())
    for stored, x, expected in (first, pickle.loads(pickle.dumps(first))):
        runs = vitrify.statistics().runs
        actual = (stored.values, stored.indices) if path.stem == "result" else stored(x)
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=0.02 if "cal" in path.stem else 1e-6
        )
        assert path.stem in ("program", "result") or vitrify.statistics().runs > runs


def test_an_old_pickle_finds_its_modules_in_a_new_process_without_pytorch():
    script = """
import pickle, sys
assert pickle.loads(b"cvitrify.serving.program\\nfrom_bytes\\n.").__name__ == "from_bytes"
assert "torch" not in sys.modules
"""
    subprocess.run(
        [sys.executable, "-c", script], cwd=Path(vitrify.__file__).parents[1], check=True
    )
