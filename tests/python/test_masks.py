"""What attention makes of a boolean mask that is built from positions."""

import pytest
import torch
import torch.nn.functional as F
from checks import assert_runs_like_eager, attention_kernels, compile_fully

CAUSAL, BIASED = {"causal"}, {"bias"}

MASKS = {
    "causal": (lambda query, key, seen: key <= query, CAUSAL),
    "strict": (lambda query, key, seen: key < query + 1, CAUSAL),
    "shifted_alike": (lambda query, key, seen: query + 5 >= key + 5, CAUSAL),
    "padded": (lambda query, key, seen: (key <= query) & seen[:, None, None], CAUSAL | BIASED),
    "windowed": (lambda query, key, seen: (key <= query) & (key > query - 3), CAUSAL | BIASED),
    "gathered": (lambda query, key, seen: (key <= query) & (seen[0] | True)[key], CAUSAL),
    "open": (lambda query, key, seen: (key >= 0) & (query < len(query)), set()),
    "without_diagonal": (lambda query, key, seen: key < query, BIASED),
    "ahead": (lambda query, key, seen: key <= query + 1, BIASED),
    "reversed": (lambda query, key, seen: key >= query, BIASED),
    "flipped": (lambda query, key, seen: key <= query.flip(0), BIASED),
    "doubled": (lambda query, key, seen: key * 2 <= query, BIASED),
    "either": (lambda query, key, seen: (key <= query) | seen[:, None, None], BIASED),
    "negated": (lambda query, key, seen: ~((key <= query) & seen[:, None, None]), BIASED),
    "wrapping": (lambda query, key, seen: key + (2**63 - 9) <= query + (2**63 - 9), BIASED),
}


def attending(make_mask):
    def attend(queries, keys, seen):
        query, key = torch.arange(queries.size(2))[:, None], torch.arange(keys.size(2))
        return F.scaled_dot_product_attention(queries, keys, keys, make_mask(query, key, seen))

    return attend


def inputs(queries, keys):
    seen = torch.rand(2, keys) < 0.7
    seen[0, :4] = False  # So the first queries see nothing.
    return torch.randn(2, 3, queries, 16), torch.randn(2, 3, keys, 16), seen


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", MASKS)
def test_only_what_positions_do_not_decide_stays_a_bias(name, dynamic):
    make_mask, expected = MASKS[name]
    compiled = compile_fully(eager := attending(make_mask), dynamic)
    for sizes in ((70, 150), (41, 33)):
        assert_runs_like_eager(compiled, eager, *(given := inputs(*sizes)))
        assert attention_kernels(lambda: compiled(*given)) == [expected]


def test_an_index_out_of_range_raises_although_the_mask_would_hide_nothing():
    compiled = compile_fully(attending(lambda query, key, seen: (seen[0] | True)[key + 1][None]))
    with pytest.raises(IndexError):
        compiled(*inputs(40, 40))
