"""Attention by the processor's instructions for int8 and bfloat16."""

import pytest
import torch
import torch.nn.functional as F
from checks import compile_fully
from eager_schemes import decibels
from torch import nn

import vitrify
from vitrify import _core

INSTRUCTIONS = _core.host_instructions()
HAS_INT8 = INSTRUCTIONS.get("int8", "pmaddwd") != "pmaddwd"


class Attend(nn.Module):
    def forward(self, q, k, v, mask=None, is_causal=False):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal)


def operands(queries=70, keys=90, dtype=torch.float32):
    """The keys share an offset that would take most of their bits."""
    q, k, v = (torch.randn(2, 3, rows, 40) for rows in (queries, keys, keys))
    return q.to(dtype), (k + 10 * torch.randn(40)).to(dtype), v.to(dtype)


def assert_is_rounded_if(is_rounded, actual, expected, least):
    low, high = (least, 70) if is_rounded else (100, torch.inf)
    assert low < decibels(actual, expected) <= high


@pytest.mark.parametrize("kind", ["plain", "masked", "causal"])
def test_int8_is_taken_if_it_is_asked_for_and_fast(kind):
    inputs = *operands(), torch.rand(70, 90) < 0.7 if kind == "masked" else None, kind == "causal"
    result = compile_fully(Attend(), quantize_attention=True)(*inputs)
    assert_is_rounded_if(HAS_INT8, result, Attend()(*inputs), 33)


@pytest.mark.parametrize("is_causal", [False, True])
def test_what_no_query_sees_may_hold_anything(is_causal):
    q, k, v = operands()
    k[:, :, 70:], v[:, :, 70:] = 1e4, -1e4
    inputs = q, k, v, None if is_causal else (torch.arange(90) < 70)[None], is_causal
    result = compile_fully(Attend(), quantize_attention=True)(*inputs)
    assert_is_rounded_if(HAS_INT8, result, Attend()(*inputs), 33)


def test_no_scheme_rounds_attention():
    inputs = operands()
    result = compile_fully(Attend(), quantization="int8dq")(*inputs)
    assert_is_rounded_if(False, result, Attend()(*inputs), 33)


def test_a_new_length_compiles_nothing():
    compiled = compile_fully(Attend(), quantize_attention=True)
    first = operands(140, 150)
    for x in first:
        torch._dynamo.mark_dynamic(x, 2)
    compiled(*first)
    programs = vitrify.statistics().programs
    for inputs in (operands(2, 3), operands(33, 257)):
        assert_is_rounded_if(HAS_INT8, compiled(*inputs), Attend()(*inputs), 33)
    assert vitrify.statistics().programs == programs


@pytest.mark.parametrize("position", range(3))
def test_a_nan_reaches_its_own_head_alone(position):
    inputs = operands()
    inputs[position][1, 2, 3, 4] = torch.nan
    result = compile_fully(Attend(), quantize_attention=True)(*inputs)
    assert torch.equal(result.isnan(), Attend()(*inputs).isnan())


def test_a_saved_program_keeps_the_option(tmp_path):
    inputs = operands()
    vitrify.export(Attend(), inputs, quantize_attention=True).save(tmp_path / "model.vitrify")
    result = vitrify.load(tmp_path / "model.vitrify")(*inputs)
    assert_is_rounded_if(HAS_INT8, result, Attend()(*inputs), 33)


def test_float32_takes_bfloat16_if_that_is_enabled():
    inputs = operands()
    result = compile_fully(Attend(), enabled_precisions={torch.bfloat16})(*inputs)
    assert_is_rounded_if("bfloat16" in INSTRUCTIONS, result, Attend()(*inputs), 25)


def test_bfloat16_is_as_exact_as_eagers():
    inputs = operands(dtype=torch.bfloat16)
    exact = Attend()(*(x.double() for x in inputs))
    assert (
        decibels(compile_fully(Attend())(*inputs), exact) > decibels(Attend()(*inputs), exact) - 1
    )
