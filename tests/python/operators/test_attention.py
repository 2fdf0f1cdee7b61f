"""Masks, and which ways of writing attention become the fused kernel."""

import math

import pytest
import torch
from checks import assert_runs_like_eager, compile_fully
from torch.nn import functional

LOWEST = torch.finfo(torch.float32).min
KEYS = 210


def scores(q, k):
    return q @ k.mT


FUSED = {
    "plain": lambda q, k, v, bias, hidden: (scores(q, k) / 3).softmax(-1) @ v,
    "scale after bias": lambda q, k, v, bias, hidden: ((bias + scores(q, k)) * 0.3).softmax(-1) @ v,
    "masked_fill": lambda q, k, v, bias, hidden: (
        (scores(q, k) * 0.3 + bias).masked_fill(hidden, -math.inf).softmax(-1) @ v
    ),
    "where, then bias": lambda q, k, v, bias, hidden: (
        (torch.where(~hidden, scores(q, k) / 4, LOWEST) + bias).softmax(-1) @ v
    ),
    "einsum": lambda q, k, v, bias, hidden: torch.einsum(
        "bhij,bhjd->bhid", (torch.einsum("bhid,bhjd->bhij", q, k) / 3).softmax(-1), v
    ),
    "other widths": lambda q, k, v, bias, hidden: functional.scaled_dot_product_attention(
        q, k, v[..., :5], ~hidden
    ),
}

UNFUSED = {
    "over the queries": lambda q, k, v, bias, hidden: scores(q, k).softmax(-2) @ v,
    "over the heads": lambda q, k, v, bias, hidden: scores(q, k).softmax(1) @ v,
    "heads swapped": lambda q, k, v, bias, hidden: scores(q, k).transpose(0, 1).softmax(-1) @ v,
    "mild fill": lambda q, k, v, bias, hidden: scores(q, k).masked_fill(hidden, -2).softmax(-1) @ v,
    "fill scaled away": lambda q, k, v, bias, hidden: (
        (scores(q, k).masked_fill(hidden, LOWEST) * 1e-37).softmax(-1) @ v
    ),
    "capped": lambda q, k, v, bias, hidden: scores(q, k).tanh().softmax(-1) @ v,
}


def operands(queries):
    """The last block of keys is hidden from all, and every key from the first query."""
    hidden = torch.rand(queries, KEYS) < 0.3
    hidden[:, 180:] = hidden[0] = True
    tensors = [torch.randn(2, 2, length, 8) for length in (queries, KEYS, KEYS)]
    return *tensors, torch.randn(2, 1, KEYS), hidden


def run_each(forms, folder, *inputs):
    """Compares each form with eager, and counts the attention that was recognised."""

    def model(*inputs):
        return {name: form(*inputs) for name, form in forms.items()}

    assert_runs_like_eager(compile_fully(model, debug=folder), model, *inputs)
    (stage,) = folder.glob("*/*-fuse_attention.txt")
    return stage.read_text().count("= attention(")


@pytest.mark.parametrize("queries", [2, 21])
def test_attention_written_by_hand_is_fused(queries, tmp_path):
    assert run_each(FUSED, tmp_path, *operands(queries)) == len(FUSED)


def test_what_only_resembles_attention_is_not(tmp_path):
    assert run_each(UNFUSED, tmp_path, *operands(21)) == 0


@pytest.mark.parametrize("queries", [2, 21])
def test_a_fill_hides_a_key_that_is_nan(queries, tmp_path):
    q, k, v, bias, hidden = operands(queries)
    k[:, :, 3], hidden[:, 3] = math.nan, True
    forms = {name: FUSED[name] for name in ("masked_fill", "where, then bias")}
    assert run_each(forms, tmp_path, q, k, v, bias, hidden) == len(forms)


@pytest.mark.parametrize("keys", [4, 40])
def test_a_nan_query_gives_nan_with_any_number_of_keys(keys):
    q, k, v = (torch.randn(2, 3, rows, 8) for rows in (26, keys, keys))
    q[1, 2, 3, 4] = torch.nan
    result = compile_fully(lambda *x: torch.nn.functional.scaled_dot_product_attention(*x))(q, k, v)
    assert torch.equal(result.isnan(), q.isnan().any(-1, keepdim=True).expand_as(q))
