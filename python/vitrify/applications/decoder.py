"""The entries of a transformers model that generates: a decoder over a KV cache, and its encoder.

docs/file-format.md has the names that the runtime relies on.
"""

import inspect
import json
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from transformers import DynamicCache, EncoderDecoderCache, GenerationConfig
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutput

import vitrify
from vitrify.errors import AccuracyWarning, CompilationError, OptionError, summarise

BATCH = Dim("batch", min=1)

_TYPICAL_TOKENS, _TYPICAL_LENGTH = 48, 96
"""The code is tuned for a prompt of so many tokens, with so many positions in all."""

_DEFAULT_MAX_TOKENS = 256

_LEFT_OUT = """
    num_beams min_length min_new_tokens forced_eos_token_id bad_words_ids sequence_bias min_p
    typical_p epsilon_cutoff eta_cutoff encoder_no_repeat_ngram_size encoder_repetition_penalty
    exponential_decay_length_penalty guidance_scale stop_strings
"""
"""The settings of a `GenerationConfig` that a program does not follow."""


class _Layer(DynamicLayer):  # type: ignore[misc]
    """Writes into tensors that have room for later positions too."""

    def __init__(self, keys: Tensor, values: Tensor, length: Any) -> None:
        super().__init__()
        self.keys, self.values, self.length, self.is_initialized = keys, values, length, True

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, self.length = self.length, self.length + keys.shape[2]
        self.keys.narrow(2, start, keys.shape[2]).copy_(keys)
        self.values.narrow(2, start, keys.shape[2]).copy_(values)
        return self.keys.narrow(2, 0, self.length), self.values.narrow(2, 0, self.length)

    def get_seq_length(self) -> Any:
        return self.length


def _as_cache(tensors: Sequence[Tensor], length: Any) -> Any:
    cache = DynamicCache()
    cache.layers = [_Layer(*pair, length) for pair in zip(tensors[::2], tensors[1::2], strict=True)]
    return cache


def _tensors_of(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def _call(model: Any, cache: Any, **arguments: Any) -> Tensor:
    """Gives the last position's scores. An argument that the model lacks is left out."""
    accepted = inspect.signature(model.forward).parameters
    arguments |= {"cache" if "cache" in accepted else "past_key_values": cache, "logits_to_keep": 1}
    result = model(use_cache=True, **{k: x for k, x in arguments.items() if k in accepted})
    scores: Tensor = result.logits[:, -1].float()
    return scores


def _past(tokens: Tensor, mask: Tensor, cache: Sequence[Tensor]) -> Any:
    torch._check(tokens.shape[1] <= mask.shape[1])
    torch._check(mask.shape[1] <= cache[0].shape[2])
    return _as_cache(cache, mask.shape[1] - tokens.shape[1])


def _continue(
    model: Any, tokens: Tensor, mask: Tensor, cache: Sequence[Tensor]
) -> dict[str, Tensor]:
    past = _past(tokens, mask, cache)
    positions = (mask.cumsum(1) - 1).clamp(min=0).narrow(1, past.get_seq_length(), tokens.shape[1])
    return {
        "scores": _call(model, past, input_ids=tokens, attention_mask=mask, position_ids=positions)
    }


def _decode(
    model: Any,
    tokens: Tensor,
    mask: Tensor,
    cache: Sequence[Tensor],
    memory: Sequence[Tensor],
    source_mask: Tensor,
) -> dict[str, Tensor]:
    both = EncoderDecoderCache(_past(tokens, mask, cache), _as_cache(memory, memory[0].shape[2]))
    # With their keys and values at hand, only the shape of the encoder's states is read.
    states = memory[0].new_zeros(*source_mask.shape, model.config.hidden_size)
    return {"scores": _attend_to(model, states, source_mask, tokens, both)}


def _attend_to(
    model: Any, states: Tensor, source_mask: Tensor, tokens: Tensor, cache: Any
) -> Tensor:
    return _call(
        model,
        cache,
        encoder_outputs=BaseModelOutput(last_hidden_state=states),
        attention_mask=source_mask,
        decoder_input_ids=tokens,
    )


def remember(model: Any, states: Tensor, source_mask: Tensor) -> dict[str, Any]:
    """What the entry `encode` gives: each layer's keys and values of the encoder's states."""
    cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
    _attend_to(model, states, source_mask, source_mask.new_zeros(states.shape[0], 1), cache)
    return {"memory": _tensors_of(cache.cross_attention_cache), "source_mask": source_mask}


def as_method(function: Callable[..., Any], model: Any) -> Callable[..., Any]:
    """The program's weights then have the names of the model's `state_dict`."""
    return types.MethodType(function, model)


@torch.no_grad()
def _filled_cache(model: Any, encoded: Mapping[str, Any], tokens: Tensor) -> list[Tensor]:
    """A real call shows what each layer keeps, and gives values on which to check a program."""
    cache = DynamicCache()
    try:
        if encoded:
            memory, source_mask = encoded["memory"], encoded["source_mask"]
            states = memory[0].new_zeros(*source_mask.shape, model.config.hidden_size)
            _attend_to(
                model, states, source_mask, tokens, EncoderDecoderCache(cache, DynamicCache())
            )
        else:
            _call(model, cache, input_ids=tokens)
        tensors = _tensors_of(cache)
        if not tensors or any(x.dim() != 4 or x.shape[2] != tokens.shape[1] for x in tensors):
            raise ValueError("it keeps something other than a key and a value for each position")
    except Exception as error:
        raise CompilationError(
            f"a {type(model).__name__} cannot generate over a program's KV cache: "
            f"{summarise(error)}. With use_cache=False, vitrify.export gives its forward pass."
        ) from error
    return [x.clone(memory_format=torch.contiguous_format) for x in tensors]


def export_decoder(
    model: Any,
    context: int,
    options: Mapping[str, Any],
    encoded: Mapping[str, Any] | None = None,
    source: Any = None,
) -> vitrify.Program:
    """`encoded` is an example of what `remember` gives, and `source` the `Dim` of its positions."""
    if "calibration" in options:
        raise OptionError(
            "a model that generates takes no calibration yet; choose int8dq or int4dq"
        )
    # The check against eager goes to twice these sizes, plus one.
    length = min(_TYPICAL_LENGTH, (context - 1) // 2)
    count = min(_TYPICAL_TOKENS, length - 1)
    generator = torch.Generator().manual_seed(0)
    vocabulary = model.get_output_embeddings().weight.shape[0]
    tokens = torch.randint(vocabulary, (1, length + 2), generator=generator)
    cache = _filled_cache(model, encoded or {}, tokens)
    arguments = {
        "tokens": tokens[:, length - count : length].clone(),
        "mask": torch.ones(1, length, dtype=torch.int64),
        "cache": cache,
    }
    capacity = Dim("capacity", min=1)
    shapes: dict[str, Any] = {
        "tokens": (BATCH, Dim("tokens", min=1)),
        "mask": (BATCH, Dim("length", min=1)),
        "cache": [{0: BATCH, 2: capacity}] * len(cache),
    }
    if encoded:
        arguments |= encoded
        shapes["memory"] = [{0: BATCH, 2: source}] * len(encoded["memory"])
        shapes["source_mask"] = (BATCH, source)
    function = as_method(_decode if encoded else _continue, model)
    return vitrify.export(function, (), arguments, dynamic_shapes=shapes, **options)


def assemble(
    decoder: vitrify.Program,
    encoder: vitrify.Program | None,
    tokenizer: str,
    generation: Mapping[str, Any],
) -> vitrify.Program:
    entries = dict.fromkeys(("prompt", "step", "single_step"), decoder)
    description = {"generation": {"tokenizer": "tokenizer.json", **generation}}
    return vitrify.combine(
        {"encode": encoder, **entries} if encoder else entries,
        sizes={"step": {"tokens": 1}, "single_step": {"tokens": 1, "batch": 1}},
        files={"tokenizer.json": tokenizer, "application.json": json.dumps(description)},
    )


def describe(model: Any, context: int) -> dict[str, Any]:
    """The model's own settings for generating, as `application.json` has them."""
    config, plain = model.generation_config, GenerationConfig()
    settings = {name: getattr(config, name, None) for name in _LEFT_OUT.split()}
    if left_out := [
        f"{name}={value}"
        for name, value in settings.items()
        if value not in (None, 0, getattr(plain, name, None)) and (name, value) != ("num_beams", 1)
    ]:
        message = f"The program will generate without the model's {', '.join(left_out)}."
        warnings.warn(message, AccuracyWarning, stacklevel=2)
    ends = config.eos_token_id
    ends = [ends] if isinstance(ends, int) else list(ends or ())
    description = {
        "ends": ends,
        "filler": next(x for x in (config.pad_token_id, *ends, 0) if x is not None and x >= 0),
        "context": context,
        "max_tokens": config.max_new_tokens or _DEFAULT_MAX_TOKENS,
        "repetition_penalty": config.repetition_penalty,
        "no_repeat_ngram_size": config.no_repeat_ngram_size,
        "suppressed": config.suppress_tokens,
        "suppressed_at_first": config.begin_suppress_tokens,
    }
    if config.do_sample:
        top_k = 50 if config.top_k is None else config.top_k  # As `generate` has it.
        description |= {
            "temperature": config.temperature or 1,
            "top_k": top_k,
            "top_p": config.top_p,
        }
    return description
