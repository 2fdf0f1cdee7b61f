"""Accuracy on real weights, which these tests download. Run them with `-s` to see the figures."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from checks import compile_fully
from eager_schemes import layers

pytestmark = pytest.mark.slow

PARAGRAPHS = (Path(__file__).parent / "pages.txt").read_text().split("\n\n")
"""A few pages of this project's documentation."""

TO_MEASURE, TO_CALIBRATE = PARAGRAPHS[:20], PARAGRAPHS[20:]


def report(model, scheme, figure):
    assert {layer.scheme for layer in layers()} == {scheme}
    print(f"\n{model} {scheme}, {len(layers())} layers: {figure}")


@pytest.fixture(scope="module")
def gpt2():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "openai-community/gpt2"
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name),
        AutoTokenizer.from_pretrained(name),
    )

    def windows(paragraphs):
        ids = tokenizer("\n\n".join(paragraphs), return_tensors="pt").input_ids
        return ids.unfold(1, 256, 256).unbind(1)

    def scores(ids):
        return model(ids, use_cache=False).logits[0, :-1]

    def perplexity(function):
        losses = [F.cross_entropy(function(ids), ids[0, 1:]) for ids in windows(TO_MEASURE)]
        return torch.stack(losses).mean().exp().item()

    with torch.no_grad():
        print(
            f"\nGPT-2 on {256 * len(windows(TO_MEASURE))} tokens: {(plain := perplexity(scores))}"
        )
    return scores, windows(TO_CALIBRATE), lambda function: perplexity(function) / plain - 1


@pytest.mark.parametrize(
    ("scheme", "bound"),
    [
        *[(scheme, 0.02) for scheme in ("int8wo", "int8dq", "int8sq")],
        *[
            (scheme, 0.15)
            for scheme in ("int4wo", "int4wo-32", "int4dq", "fp6", "fp8wo", "fp8dq", "fp8sq")
        ],
    ],
)
def test_gpt2_keeps_its_perplexity(gpt2, scheme, bound):
    scores, samples, rise_of = gpt2
    rise = rise_of(
        compile_fully(scores, quantization=scheme, calibration=samples if "sq" in scheme else None)
    )
    report("GPT-2", scheme, f"perplexity {rise:+.2%}")
    assert rise <= bound


@pytest.mark.parametrize("scheme", ["int8wo", "int8dq", "int8sq"])
def test_minilm_keeps_its_embeddings(scheme):
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)

    def tokens(paragraphs):
        found = tokenizer(
            paragraphs, padding="max_length", max_length=64, truncation=True, return_tensors="pt"
        )
        return found.input_ids, found.attention_mask

    def embed(ids, mask):
        return (model(ids, mask).last_hidden_state * mask[..., None]).sum(1)

    samples = [tokens(TO_CALIBRATE[-20:])] if scheme == "int8sq" else None
    inputs = tokens(TO_MEASURE)
    result = compile_fully(embed, quantization=scheme, calibration=samples)(*inputs)
    cosine = F.cosine_similarity(result, embed(*inputs)).min().item()
    report("MiniLM", scheme, f"least cosine {cosine:.5f}")
    assert cosine >= 0.99


def photographs():
    """The project's own; two that scikit-learn ships, credited to danielbuechele under CC BY 2.0;
    and the portrait of Grace Hopper that Matplotlib ships.
    """
    from matplotlib.cbook import get_sample_data
    from PIL import Image
    from sklearn.datasets import load_sample_images

    files = [Path(__file__).parents[3] / "examples/coffee.jpg", *load_sample_images().filenames]
    files.append(get_sample_data("grace_hopper.jpg", asfileobj=False))
    return [Image.open(file).convert("RGB") for file in files]


def test_resnet_keeps_its_top_label():
    """Each photograph is measured with scales from the others."""
    import timm

    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = [transform(photograph)[None] for photograph in photographs()]
    kept, correlations = 0, []
    for image in images:
        samples = [other for other in images if other is not image]
        result = compile_fully(model, quantization="int8sq", calibration=samples)(image)
        expected = model(image)
        kept += int(result.argmax() == expected.argmax())
        correlations.append(torch.corrcoef(torch.cat([result, expected]))[0, 1].item())
    report(
        "ResNet-50", "int8sq", f"{kept} of {len(images)} kept, correlation {min(correlations):.4f}"
    )
    assert kept == len(images)
