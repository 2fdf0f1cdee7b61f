"""Accuracy on real weights, which these tests download. Run them with `-s` to see the figures.

The text is that of Python's `help`, by the Python Software Foundation.
"""

import json
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

import vitrify
from vitrify.tools.cli import main

pytestmark = pytest.mark.slow

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAGRAPHS = list(
    dict.fromkeys(" ".join(each.split()) for text in topics.values() for each in text.split("\n\n"))
)


@pytest.fixture
def measure(tmp_path):
    def run(model, data, schemes, *options):
        file = tmp_path / "figures.json"
        flags = "--quantization", ",".join(schemes), "--json", file, "--require-full-compilation"
        assert main(["accuracy", *map(str, (model, data, *flags, *options))]) == 0
        rows = json.loads(file.read_text())[1:]
        assert [row["scheme"] for row in rows] == list(schemes)
        return rows

    return run


def texts(model, folder):
    """The first 50,176 tokens, and the last 8,192 to calibrate on."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer("\n".join(PARAGRAPHS), verbose=False).input_ids
    assert len(ids) > 50176 + 8192
    (data := folder / "data.txt").write_text(tokenizer.decode(ids[:50176]))
    (samples := folder / "samples.txt").write_text(tokenizer.decode(ids[-8192:]))
    return data, samples


def test_gpt2_keeps_its_perplexity(measure, tmp_path):
    data, samples = texts(GPT2, tmp_path)
    rows = measure(GPT2, data, ("int8wo", "int8dq", "fp8wo", "fp6", "int4wo-32", "int4dq"))
    calibrated = ("int8sq", "fp8sq", "int4wo-32", "int4dq")
    later = measure(GPT2, data, calibrated, "--calibration", samples)
    later += measure(GPT2, data, ("int8dq",), "--quantize-attention")
    for row in rows + later:
        assert row["count"] >= 50_000
        assert row["rise"] <= (0.02 if row["scheme"].startswith("int8") else 0.15)
    for nearest, chosen in zip(rows[-2:], later[2:4], strict=True):
        assert chosen["rise"] < nearest["rise"]


def test_calibration_spares_a_small_llama_much_of_the_cost_of_4_bits(measure, tmp_path):
    data, samples = texts(SMOLLM2, tmp_path)
    int8, *nearest = measure(SMOLLM2, data, ("int8dq", "int4dq-32", "int4dq"))
    chosen = measure(SMOLLM2, data, ("int4dq-32", "int4dq"), "--calibration", samples)
    assert int8["rise"] <= 0.02
    assert all(a["rise"] < 0.75 * b["rise"] for a, b in zip(chosen, nearest, strict=True))


@torch.no_grad()
def test_a_kv_cache_of_int8_keeps_the_perplexity(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

    from vitrify.kv_cache import Int8Cache

    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    vitrify.compile(model, require_full_compilation=True)
    text = texts(SMOLLM2, tmp_path)[0].read_text()
    ids = torch.tensor(AutoTokenizer.from_pretrained(SMOLLM2)(text, verbose=False).input_ids)

    def loss(kind, window):
        scores = model(window[None], cache=kind(config=model.config)).logits[0]
        return torch.nn.functional.cross_entropy(scores[:-1], window[1:])

    windows = ids.unfold(0, 1024, 1024)[:8]
    changes = [loss(Int8Cache, window) - loss(DynamicCache, window) for window in windows]
    print(f"\nperplexity {(rise := torch.stack(changes).mean().expm1()):+.2%}")
    assert 0 < abs(rise) < 0.01


def test_minilm_keeps_its_embeddings(measure, tmp_path):
    sentences = [each for each in PARAGRAPHS if len(each) > 100]
    (data := tmp_path / "data.txt").write_text("\n".join(sentences[:500]))
    (samples := tmp_path / "samples.txt").write_text("\n".join(sentences[-50:]))
    name, schemes = "sentence-transformers/all-MiniLM-L6-v2", ("int8wo", "int8dq", "int8sq")
    for row in measure(name, data, schemes, "--calibration", samples):
        assert row["least_cosine"] >= 0.99


@pytest.fixture
def photographs(tmp_path):
    """Eight to measure, and four to calibrate on.

    Those of scikit-image are in the public domain or under CC0, but for the motorcycle, which is
    from the Middlebury stereo set of Scharstein and others. Two from scikit-learn are credited to
    danielbuechele under CC BY 2.0. Matplotlib ships the portrait of Grace Hopper.
    """
    import skimage.data
    from matplotlib.cbook import get_sample_data
    from sklearn.datasets import load_sample_images

    ours = Path(skimage.data.__file__).parent
    names = "coffee.png chelsea.png rocket.jpg motorcycle_left.png camera.png coins.png"
    china, flower = load_sample_images().filenames
    hopper = get_sample_data("grace_hopper.jpg", asfileobj=False)
    sets = {
        tmp_path / "data": [*(ours / name for name in names.split()), china, hopper],
        tmp_path / "samples": [
            ours / "astronaut.png",
            ours / "brick.png",
            ours / "ihc.png",
            flower,
        ],
    }
    for folder, files in sets.items():
        folder.mkdir()
        for file in files:
            shutil.copy(file, folder)
    return list(sets)


@pytest.mark.parametrize(
    "name",
    ["timm/resnet50.a1_in1k", "timm/mobilenetv3_large_100.ra_in1k", "google/vit-base-patch16-224"],
)
def test_a_classifier_keeps_most_labels_that_it_is_sure_of(name, measure, photographs):
    data, samples = photographs
    options = "--calibration", samples, "--crops", 50
    for row in measure(name, data, ("int8dq", "int8sq"), *options):
        assert row["count"] == 400
        assert row["same_where_sure"] >= 0.85
