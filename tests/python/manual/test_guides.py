"""The first page and the guides run as they stand, and do what their text says."""

from pathlib import Path

import numpy as np
import pytest
import torch
from manual import pages, stand_ins
from PIL import Image

import vitrify

DOCS = Path(__file__).parents[3] / "docs"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def follow(page):
    """After each block, gives its names and the records of the graphs that it compiled."""
    names = {}
    for number, block in enumerate(pages.read_blocks(DOCS / page), 1):
        graphs = vitrify.statistics().graphs
        pages.run_block(block, f"{page}, block {number}", names)
        yield dict(names), vitrify.statistics().records_since(graphs)


def layers(records):
    return [layer for record in records for part in record.segments for layer in part.layers]


def schemes(records):
    return {layer.scheme for layer in layers(records)} - {"none"}


def test_every_guide_has_a_test():
    tests = {f"test_{page.stem.replace('-', '_')}" for page in DOCS.glob("guides/*.md")}
    assert tests and tests <= globals().keys()


def test_getting_started(capsys):
    (names, compiled), (_, timed), _ = follow("index.md")
    assert compiled and not timed
    with torch.no_grad():
        # A card multiplies in TF32.
        tolerance = 1e-4 if names["device"] == "cpu" else 1e-2
        assert (names["y"] - names["model"](names["x"])).norm() < tolerance * names["y"].norm()
    assert "0 fallbacks" in capsys.readouterr().out


def test_diffusion(monkeypatch):
    stand_ins.diffusion(monkeypatch)
    (_, drawn), (_, styled), (names, _) = follow("guides/diffusion.md")
    quantized = {x.name.partition(".")[0] for x in layers(drawn) if x.scheme == "int8dq"}
    assert quantized == {"unet"} and len(drawn) > 2
    assert not styled
    assert Image.open("teapot.png").tobytes() != Image.open("styled.png").tobytes()

    eager, generator = vitrify.restore(names["pipe"]), torch.Generator().manual_seed(7)
    settings = {"negative_prompt": "blurry", "num_inference_steps": 20, "output_type": "np"}
    (expected,) = eager("a cup of coffee", generator=generator, **settings).images
    np.testing.assert_allclose(names["pixels"], expected, atol=1e-3)


def test_language_models(monkeypatch):
    stand_ins.language_models(monkeypatch)
    (_, eight), (_, four), (names, _) = follow("guides/language-models.md")
    assert len(eight) == 2 and schemes(eight) == {"int8dq"}
    assert schemes(four[-2:]) == {"int4dq-32+gptq"}
    assert names["piece"].end is not None


def test_ocr_and_detection(monkeypatch):
    stand_ins.ocr_and_detection(monkeypatch)
    *_, (names, _) = follow("guides/ocr-and-detection.md")
    parts = set(vitrify.compiled_parts(names["predictor"]))
    assert parts == {"det_predictor.model.forward", "reco_predictor.model.forward"}
    assert names["logits"].shape[::2] == (2, len(names["vocabulary"]) + 1)
    with torch.no_grad():
        (expected,) = names["model"]([torch.from_numpy(names["picture"])])
    assert len(expected["boxes"]) > 0
    np.testing.assert_allclose(names["found"]["boxes"], expected["boxes"], atol=1e-2)


def test_embeddings(capsys):
    (_, compiled), (names, _) = follow("guides/embeddings.md")
    assert schemes(compiled) == {"int8dq"}
    assert "Sand melts" in capsys.readouterr().out
    for vectors in (names["vectors"], names["shipped"]):
        assert (vectors * names["exact"]).sum(1).min() > 0.99


def test_shipping():
    *_, (names, _) = follow("guides/shipping.md")
    refitted = vitrify.load("model.vitrify")(names["batch"])
    np.testing.assert_allclose(refitted, names["scores"] + 1, atol=1e-5)
