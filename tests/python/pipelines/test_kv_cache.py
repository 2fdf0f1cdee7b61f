"""The KV cache of int8."""

import pytest
import torch
import transformers
from checks import relative_error
from evidence import compile_fully, only_compiled_work

import vitrify
from vitrify.kv_cache import Int8Cache

pytestmark = pytest.mark.usefixtures("no_gradients")


def small(kind="Llama", head_dim=64, **more):
    sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 32, "head_dim": head_dim}
    counts = {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{kind}Config")(**sizes, **counts, pad_token_id=0, **more)
    return getattr(transformers, f"{kind}ForCausalLM")(config).eval()


def stored(states):
    return Int8Cache().update(states, states, 0)[0]


@pytest.mark.parametrize("width", [20, 64])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e9])
def test_an_element_is_off_by_little_more_than_half_a_step(width, scale):
    states = torch.randn(2, 3, 5, width) * scale
    error = (stored(states) - states).abs() / states.abs().amax(-1, keepdim=True)
    assert 0 < error.max() < 0.6 / 127


def test_zeros_stay_and_what_cannot_be_held_spoils_only_its_group():
    states = torch.zeros(1, 1, 4, 64)
    states[0, 0, 1:, 0] = torch.tensor([torch.nan, -torch.inf, 1e12])
    expected = torch.zeros_like(states)
    expected[0, 0, 1:, :32] = torch.nan
    for function in (stored, compile_fully(stored)):
        torch.testing.assert_close(function(states), expected, equal_nan=True)


def steps(model, cache, ids):
    """The scores after a prompt, and after each of its last four tokens."""
    parts = ids[:, :-4], *ids[:, -4:].split(1, 1)
    return torch.cat([model(part, cache=cache).logits for part in parts], 1)


@pytest.mark.parametrize("options", [{}, {"kind": "Mistral", "head_dim": 24, "sliding_window": 64}])
def test_a_compiled_model_keeps_its_scores_in_a_quarter_of_the_memory(options):
    model, ids = small(**options), torch.randint(1, 99, (2, 21))
    expected = steps(model, plain := transformers.DynamicCache(config=model.config), ids)
    compile_fully(model, fullgraph=True)
    steps(model, Int8Cache(config=model.config), ids[:, :11])
    cache = Int8Cache(config=model.config)
    if options:  # Its layers count their tokens in Python.
        steps(model, Int8Cache(config=model.config), ids[:, :14])
    with only_compiled_work():
        actual = steps(model, cache, ids)
    assert 1e-5 < relative_error(actual, expected) < 0.01
    for ours, theirs in zip(cache.layers, plain.layers, strict=True):
        assert ours.keys.nbytes + ours.values.nbytes < 0.27 * 2 * theirs.keys.nbytes


def test_beams_reorder_it_and_generate_compiles_two_graphs():
    model, ids = small(), torch.randint(1, 99, (1, 6))

    def generate():
        cache = Int8Cache(config=model.config)
        return model.generate(ids, cache=cache, num_beams=3, max_new_tokens=5)

    expected, graphs = generate(), vitrify.statistics().graphs
    compile_fully(model, fullgraph=True)
    assert torch.equal(generate(), expected)
    assert vitrify.statistics().graphs - graphs == 2
