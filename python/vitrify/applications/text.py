"""transformers' language models, causal or with an encoder: from a prompt to text."""

from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

import vitrify
from vitrify.applications import decoder, tokenizers
from vitrify.errors import CompilationError

_UNBOUNDED_CONTEXT = 2**20
"""For a model whose positions are relative, and that states no limit."""

_MESSAGE = "\ue000"
"""Stands for a user's words in the template of a chat."""


def export(model: Any, tokenizer: Any, **options: Any) -> vitrify.Program:
    if tokenizer is None:
        raise TypeError(
            "a language model needs its tokenizer: export_application(model, tokenizer)"
        )
    if model.main_input_name != "input_ids":
        raise CompilationError(
            f"a {type(model).__name__} generates from {model.main_input_name}, and a program does "
            "so only from text or, for Whisper, from sound. vitrify.export takes its forward pass."
        )
    config = model.config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or _UNBOUNDED_CONTEXT
    carried = tokenizers.carry(tokenizer)
    generation = decoder.describe(model, context) | {"chat": _chat(tokenizer)}
    if not model.config.is_encoder_decoder:
        return decoder.assemble(
            decoder.export_decoder(model, context, options), None, carried, generation
        )

    settings = model.generation_config
    first = settings.bos_token_id if (start := settings.decoder_start_token_id) is None else start
    generation["start"] = [x for x in (first, settings.forced_bos_token_id) if x is not None]
    tokens = tokenizer(tokenizers.SAMPLES[0], return_tensors="pt").input_ids[
        :, : (context - 1) // 2
    ]
    example, source = (tokens, torch.ones_like(tokens)), Dim("source", min=1)
    with torch.no_grad():
        encoded = _encode(model, *example)
    steps = decoder.export_decoder(model, context, options, encoded, source)
    shapes = [(decoder.BATCH, source)] * 2
    encoder = vitrify.export(
        decoder.as_method(_encode, model), example, dynamic_shapes=shapes, **options
    )
    return decoder.assemble(steps, encoder, carried, generation)


def _encode(model: Any, tokens: Tensor, mask: Tensor) -> dict[str, Any]:
    states = model.get_encoder()(input_ids=tokens, attention_mask=mask).last_hidden_state
    return decoder.remember(model, states, mask)


def _chat(tokenizer: Any) -> dict[str, str] | None:
    if not getattr(tokenizer, "chat_template", None):
        return None
    turn = [{"role": "user", "content": _MESSAGE}]
    text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    before, found, after = text.partition(_MESSAGE)
    return {"before": before, "after": after} if found else None
