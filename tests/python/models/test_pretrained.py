"""Real models with their real weights, from the model hub."""

import pytest
import timm
import torch
from checks import compile_fully, relative_error
from proof import TOLERANCE
from transformers import AutoModelForImageClassification, AutoModelForMaskedLM, AutoTokenizer

import vitrify

SENTENCES = [
    "The capital of France is [MASK].",
    "A compiler turns programs into [MASK] code, one small function after another.",
    "Glass is made from [MASK].",
]


def pictures(batch):
    return torch.randn(batch, 3, 224, 224)


def resnet50():
    model = timm.create_model("hf_hub:timm/resnet50.a1_in1k", pretrained=True)
    return model, lambda batch: {"x": pictures(batch)}


def bert():
    name = "google-bert/bert-base-uncased"
    tokenizer = AutoTokenizer.from_pretrained(name)

    def inputs(batch):
        texts = (SENTENCES * batch)[:batch]
        encoded = tokenizer(texts, padding="max_length", max_length=24 + batch, return_tensors="pt")
        assert not encoded["attention_mask"].all()
        return encoded

    return AutoModelForMaskedLM.from_pretrained(name), inputs


def vit():
    model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return model, lambda batch: {"pixel_values": pictures(batch)}


@pytest.mark.parametrize("load", [resnet50, bert, vit])
@torch.no_grad()
def test_a_pretrained_model_compiles_fully_and_matches_eager(load):
    model, make_inputs = load()
    compiled = compile_fully(model.eval())
    after = {}
    for batch in (1, 3, 8):
        inputs, runs = make_inputs(batch), vitrify.statistics().runs
        actual, expected = (getattr(y, "logits", y) for y in (compiled(**inputs), model(**inputs)))
        after[batch] = vitrify.statistics()
        assert after[batch].runs == runs + 1
        assert relative_error(actual, expected) <= TOLERANCE
    assert after[8].graphs == after[3].graphs
    assert after[8].kernels_generated == after[3].kernels_generated
