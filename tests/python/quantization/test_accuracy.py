"""Accuracy on real weights, which these tests download. Run them with `-s` to see the figures.

The text is that of Python's `help`, by the Python Software Foundation.
"""

import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

import vitrify
from vitrify.tools.accuracy import scores, tasks

pytestmark = pytest.mark.slow

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAGRAPHS = list(
    dict.fromkeys(" ".join(each.split()) for text in topics.values() for each in text.split("\n\n"))
)


def measure(model, data, samples, names, crops=1):
    """A name is a scheme, and then any of "calibrated", "attention" and "depthwise"."""
    task = tasks.task_for(model, crops)
    calibration = task.calibration(str(samples))
    settings = {
        name: {
            "quantization": name.split()[0],
            "calibration": calibration if "calibrated" in name else None,
            "quantize_attention": "attention" in name,
            "quantize_depthwise": "depthwise" in name,
            "require_full_compilation": True,
        }
        for name in names
    }
    found = scores.compare(task, str(data), settings)
    for name, figures in found.items():
        print(
            f"\n{model} {name}:", *(f"{key} {value:.5g}" for key, value in figures.items()), end=""
        )
    return {name: found[name] for name in names}


def texts(model, folder):
    """The first 50,176 tokens, and the last 8,192 to calibrate on."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer("\n".join(PARAGRAPHS), verbose=False).input_ids
    assert len(ids) > 50176 + 8192
    (data := folder / "data.txt").write_text(tokenizer.decode(ids[:50176]))
    (samples := folder / "samples.txt").write_text(tokenizer.decode(ids[-8192:]))
    return data, samples


@pytest.mark.parametrize(
    ("model", "more"),
    [(GPT2, ["int8wo", "int8sq calibrated", "fp8wo", "fp6"]), (SMOLLM2, [])],
)
def test_a_language_model_keeps_its_perplexity(model, more, tmp_path):
    nearest = ["int4dq-32", "int4dq"]
    names = ["int8dq", "int8dq attention", *nearest, *(f"{n} calibrated" for n in nearest), *more]
    found = measure(model, *texts(model, tmp_path), names)
    for name, figures in found.items():
        assert figures["count"] >= 50_000
        assert name.startswith("int4") or figures["rise"] <= (0.02 if "int8" in name else 0.15)
    for name in nearest:
        assert found[f"{name} calibrated"]["rise"] < 0.75 * found[name]["rise"]


@torch.no_grad()
def test_a_kv_cache_of_int8_keeps_the_perplexity(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

    from vitrify.kv_cache import Int8Cache

    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    vitrify.compile(model, require_full_compilation=True)
    text = texts(SMOLLM2, tmp_path)[0].read_text()
    ids = torch.tensor(AutoTokenizer.from_pretrained(SMOLLM2)(text, verbose=False).input_ids)

    def loss(kind, window):
        logits = model(window[None], cache=kind(config=model.config)).logits[0]
        return torch.nn.functional.cross_entropy(logits[:-1], window[1:])

    windows = ids.unfold(0, 1024, 1024)[:8]
    changes = [loss(Int8Cache, window) - loss(DynamicCache, window) for window in windows]
    print(f"\nperplexity {(rise := torch.stack(changes).mean().expm1()):+.2%}")
    assert 0 < abs(rise) < 0.01


def test_minilm_keeps_its_embeddings(tmp_path):
    sentences = [each for each in PARAGRAPHS if len(each) > 100]
    (data := tmp_path / "data.txt").write_text("\n".join(sentences[:500]))
    (samples := tmp_path / "samples.txt").write_text("\n".join(sentences[-50:]))
    names = "int8wo", "int8dq", "int8sq calibrated"
    for row in measure("sentence-transformers/all-MiniLM-L6-v2", data, samples, names).values():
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
def test_a_classifier_keeps_most_labels_that_it_is_sure_of(name, photographs):
    names = ["int8dq", "int8sq calibrated"]
    names += ["int8sq calibrated depthwise"] * ("mobilenet" in name)
    for row in measure(name, *photographs, names, crops=40).values():
        assert row["count"] == 320
        assert row["same_where_sure"] >= 0.85
