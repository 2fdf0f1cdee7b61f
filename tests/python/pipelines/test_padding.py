"""One pair of graphs for every prompt, and the models for which that would be wrong."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from checks import attention_kernels, relative_error
from evidence import TOLERANCE, compile_fully
from test_transformers import greedy
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import vitrify
from vitrify import releases

pytestmark = pytest.mark.skipif(
    not releases.is_newest(torch.__version__), reason="other releases trace each case"
)

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "head_dim": 8}


def small(kind="llama", **settings):
    settings = {"num_hidden_layers": 3, "num_key_value_heads": 2, **SIZES, **settings}
    config = transformers.AutoConfig.for_model(kind, vocab_size=99, pad_token_id=0, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def request(batch, length, padding):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, :padding] = 0
    return {"input_ids": torch.randint(3, 99, mask.shape), "attention_mask": mask}


def count_graphs(model, requests, eager=None):
    eager, start = eager or copy.deepcopy(model), vitrify.statistics()
    compile_fully(model, fullgraph=True)
    for sizes in requests:
        (tokens, logits), expected = (
            greedy(each, 3, **one) for one in [request(*sizes)] for each in (model, eager)
        )
        assert torch.equal(tokens, expected[0])
        assert relative_error(logits, expected[1]) <= TOLERANCE
    assert vitrify.statistics().runs >= start.runs + 3 * len(requests)
    return vitrify.statistics().graphs - start.graphs


REQUESTS = [(1, 7, 0), (3, 5, 0), (1, 6, 2), (1, 1, 0), (2, 9, 8), (2, 1, 0)]
EITHER = [(1, 7, 0), (1, 7, 2), (1, 7, 0)]


@pytest.mark.parametrize("first", [0, 3, 4], ids=["lone", "one_token", "padded_batch"])
def test_one_pair_serves_every_prompt(first):
    assert count_graphs(small(), REQUESTS[first:] + REQUESTS[:first]) == 2


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3", {}),  # It asks whether the mask is a dictionary.
        ("mistral", {"sliding_window": 64}),
        ("gpt_neox", {}),
        ("qwen3_moe", {"num_hidden_layers": 1, "moe_intermediate_size": 16}),
        ("gemma2", {"num_hidden_layers": 2, "sliding_window": 64}),
        ("llama", {"attn_implementation": "eager"}),
    ],
)
def test_so_it_does_for_other_architectures(kind, settings):
    assert count_graphs(small(kind, **settings), REQUESTS) == 2


def test_so_it_does_beneath_accelerates_hooks():
    eager = copy.deepcopy(model := small(num_hidden_layers=1))
    add_hook_to_module(model, AlignDevicesHook(io_same_device=True))
    assert count_graphs(model, EITHER, eager) == 2


@pytest.mark.slow
def test_a_sliding_window_may_fill():
    count_graphs(small("gemma3_text", sliding_window=8), [(1, 3, 0), (2, 7, 3), (1, 12, 0)])


@pytest.mark.parametrize("scheme", [None, "int8dq"])
def test_only_a_padded_prompt_pays_for_a_mask(scheme):
    model = compile_fully(small(num_hidden_layers=1), quantization=scheme)
    for padding, expected in ((0, {"causal"}), (2, {"causal", "bias"}), (0, {"causal"})):
        one = request(1, 40, padding)
        greedy(model, 1, **one)
        assert attention_kernels(lambda: greedy(model, 1, **one)) == [expected]  # noqa: B023


def test_another_process_finds_the_pair_for_other_prompts_too(tmp_path, monkeypatch):
    monkeypatch.setenv("VITRIFY_CACHE_DIR", str(tmp_path))
    for requests, saving in ((REQUESTS[:1], None), (REQUESTS, "tracing")):
        torch.compiler.reset()
        assert count_graphs(small(num_hidden_layers=1), requests) == 2
        assert [record.cached for record in vitrify.statistics().records[-2:]] == [saving] * 2


def asking(question):
    class Asking(transformers.LlamaModel):
        def forward(self, *args, attention_mask=None, **kwargs):
            before = question(attention_mask) if self.asks_first else 0
            result = super().forward(*args, attention_mask=attention_mask, **kwargs)
            after = 0 if self.asks_first else question(attention_mask)
            result.last_hidden_state = result.last_hidden_state * (1 + before + after)
            return result

    return Asking


@pytest.mark.parametrize(
    ("question", "asks_first"),
    [
        (lambda mask: mask is None, True),
        (lambda mask: mask is None, False),
        (lambda mask: isinstance(mask, torch.Tensor), True),
        (lambda mask: 0 if {"mask": mask}.get("mask") is None else mask.sum(), False),
    ],
    ids=["before", "after", "class", "dictionary"],
)
def test_a_model_that_looks_at_its_mask_sees_what_was_passed(question, asks_first):
    model = small(num_hidden_layers=1)
    model.model.__class__, model.model.asks_first = asking(question), asks_first
    assert count_graphs(model, EITHER) == 4


def test_attention_that_is_not_causal_gets_no_mask_that_eager_would_not_make():
    eager = copy.deepcopy(model := small(num_hidden_layers=4))
    assert count_graphs(model, EITHER[:1], eager) == 2
    for each in (model, eager):
        each.model.layers[2].self_attn.is_causal = False
    assert count_graphs(model, EITHER, eager) == 4


class Looking(LlamaDecoderLayer):
    def forward(self, states, attention_mask=None, **kwargs):
        factor = 2 if attention_mask is None else 1
        return super().forward(states, attention_mask=attention_mask, **kwargs) * factor


def test_a_layer_that_looks_at_its_mask_sees_what_eager_makes():
    model = small(num_hidden_layers=2)
    model.model.layers[0].__class__ = Looking
    assert count_graphs(model, EITHER) == 4


def test_so_does_an_attention_of_the_users(monkeypatch):
    def attend(module, query, key, value, mask, **_):
        attended = F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
        return attended.transpose(1, 2), None

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", attend)
    assert count_graphs(small(num_hidden_layers=2), EITHER) == 4


@torch.no_grad()
def test_layers_may_keep_caches_of_different_lengths():
    eager = copy.deepcopy(model := small(num_hidden_layers=2))
    prompt, token = torch.randint(3, 99, (1, 9)).split([8, 1], 1)
    cache = eager(prompt).past_key_values
    pruned = cache.layers[1]
    pruned.keys, pruned.values = (x[:, :, 3:].contiguous() for x in (pruned.keys, pruned.values))
    expected = eager(input_ids=token, past_key_values=copy.deepcopy(cache)).logits
    actual = compile_fully(model, fullgraph=True)(input_ids=token, past_key_values=cache).logits
    assert relative_error(actual, expected) <= TOLERANCE


class Prefixing(transformers.LlamaModel):
    def forward(self, input_ids, position_ids, **kwargs):
        return super().forward(input_ids=input_ids.repeat(1, 2), **kwargs)


def test_a_model_may_attend_to_more_tokens_than_it_is_given():
    model = small(num_hidden_layers=1)
    model.model.__class__ = Prefixing
    count_graphs(model, [(1, 7, 0), (2, 4, 0)])
