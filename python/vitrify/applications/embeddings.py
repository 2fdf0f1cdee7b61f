"""sentence-transformers: from texts to the vectors that `encode` gives."""

import json
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import Dim

import vitrify
from vitrify.applications import tokenizers
from vitrify.errors import CompilationError

_TOLERANCE = 1e-3
"""Relative, between two ways of computing one vector in PyTorch."""


def export(
    model: Any, _: None = None, /, prompt: str | None = None, **options: Any
) -> vitrify.Program:
    """`prompt` goes before each text, as it does in `encode`."""
    prompt = model.prompts.get(model.default_prompt_name, "") if prompt is None else prompt
    tokenizer, longest = model.tokenizer, model.max_seq_length
    carried = tokenizers.carry(tokenizer, longest)
    texts = [prompt + text for text in tokenizers.SAMPLES]
    batch = tokenizer(texts, padding=True, truncation=True, max_length=longest, return_tensors="pt")
    example = batch.input_ids, batch.attention_mask

    expected = model.encode(list(tokenizers.SAMPLES), prompt=prompt)
    with torch.no_grad():
        error = _embed(model, *example)["embeddings"].numpy() - expected
    if not np.linalg.norm(error) <= _TOLERANCE * np.linalg.norm(expected):
        raise CompilationError(
            "this model's encode does more than to call its modules on the tokens and their mask, "
            "as when pooling leaves the prompt out. Give vitrify.export a module that does so."
        )

    shape = Dim("batch", min=1), Dim("length", min=1, max=longest)
    program = vitrify.export(
        types.MethodType(_embed, model), example, dynamic_shapes=[shape] * 2, **options
    )
    text = {
        "name": "text",
        "prefix": prompt,
        "tokenizer": "tokenizer.json",
        "tokens": "input_ids",
        "mask": "attention_mask",
    }
    files = {"tokenizer.json": carried, "application.json": json.dumps({"texts": [text]})}
    return vitrify.combine({"encode": program}, files=files)


def _embed(model: Any, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
    vectors = model({"input_ids": input_ids, "attention_mask": attention_mask})[
        "sentence_embedding"
    ]
    return {"embeddings": vectors[:, : model.truncate_dim].float()}
