"""A Llama of transformers' under llama.cpp, through the C interface of llama-cpp-python."""

import ctypes
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_TOKENS = 512


def write_gguf(model: Any, path: Path, tokenizer: Any = None) -> None:
    """In float32. The tokenizer is SmolLM's, and without one the model must be given tokens."""
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("gpt2" if tokenizer else "none")
    if tokenizer:
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
        merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
        writer.add_token_merges(list(map(" ".join, merges)))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        values = weight.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Its rotary embedding pairs neighbours, and transformers' pairs the halves of a head.
            halves = values.unflatten(0, (-1, 2, config.head_dim // 2))
            values = halves.transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(source: Path, scheme: str) -> Path:
    import llama_cpp as api

    path = source.with_suffix(f".{scheme}.gguf")
    settings = api.llama_model_quantize_default_params()
    settings.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{scheme.upper()}")
    if api.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not quantize {source}")
    return path


class LlamaCpp:
    def __init__(self, source: Path, scheme: str | None, threads: int) -> None:
        """With a scheme, it quantizes the file first."""
        import llama_cpp

        self._api = api = llama_cpp
        api.llama_backend_init()
        path = bytes(quantize(source, scheme) if scheme else source)
        model = api.llama_model_load_from_file(path, api.llama_model_default_params())
        if not model:
            raise RuntimeError(f"llama.cpp could not load {path.decode()}")
        options = api.llama_context_default_params()
        options.n_ctx = options.n_batch = options.n_ubatch = MOST_TOKENS
        options.n_threads = options.n_threads_batch = threads
        self._context = api.llama_init_from_model(model, options)
        self._words = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self._batch = api.llama_batch_init(MOST_TOKENS, 0, 1)

    def logits(self, tokens: Sequence[int], start: int = 0, kept: int = 1) -> NDArray[np.float32]:
        """Those of the last `kept` tokens, which follow the first `start` of the previous calls."""
        api, batch = self._api, self._batch
        if start == 0:
            api.llama_memory_clear(api.llama_get_memory(self._context), False)
        batch.n_tokens = len(tokens)
        for i, token in enumerate(tokens):
            batch.token[i], batch.pos[i], batch.n_seq_id[i] = token, start + i, 1
            batch.seq_id[i][0], batch.logits[i] = 0, i >= len(tokens) - kept
        if api.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode")
        return np.ctypeslib.as_array(api.llama_get_logits(self._context), (kept, self._words))
