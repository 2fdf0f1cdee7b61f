"""Models of many families run wholly in generated code, and give eager's answer."""

import pytest
import timm
import torch
from proof import assert_compiles_whole_and_agrees, cases

from benchmarks import architectures

FAST = {"resnet10t", "edgenext_xx_small", "gpt2", "t5", "whisper"}


@pytest.mark.parametrize("name", cases(architectures.ARCHITECTURES, FAST))
def test_an_architecture_compiles_whole_and_agrees(name):
    assert_compiles_whole_and_agrees(*architectures.build(name))


def test_the_sweep_is_wide():
    families = {timm.models.model_entrypoint(name).__module__ for name in architectures.TIMM}
    assert len(families) >= 40
    assert len(architectures.TRANSFORMERS) >= 20


def test_no_weight_or_statistic_is_left_trivial():
    model, _ = architectures.build("resnet10t")
    tensors = [x for x in model.state_dict().values() if torch.is_floating_point(x)]
    assert all(x.std() > 0 for x in tensors)
