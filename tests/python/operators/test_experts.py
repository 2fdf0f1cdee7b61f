"""Mixtures of experts."""

import pytest
import torch
import transformers
from agreement import check
from checks import compile_fully, relative_error

from tests.python.export.exports import stage


@pytest.mark.parametrize("ends", [[0, 0, 1, 1], [3, 3, 50, 51], [200, 230, 231, 500]])
def test_a_grouped_product(ends):
    def multiply(x, weights, ends):
        return torch._grouped_mm(x, weights.mT, offs=ends)

    x, weights = torch.randn(ends[-1], 24).bfloat16(), torch.randn(4, 40, 24).bfloat16()
    check(multiply, x, weights, torch.tensor(ends, dtype=torch.int32))


@torch.no_grad()
def test_mixtral_compiles_whole_and_copies_no_experts_weights(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 88, "num_hidden_layers": 1, "vocab_size": 50}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads)).eval()
    compiled = compile_fully(model, debug=tmp_path)
    for length in (1, 37, 200):
        tokens = torch.randint(50, (1, length))
        actual, expected = (each(tokens, use_cache=False).logits for each in (compiled, model))
        assert relative_error(actual, expected) < 1e-5
    assert stage(tmp_path, "algorithms").count("indirect") == 2
