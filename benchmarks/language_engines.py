"""The language models that are timed, and what a worker does with each engine."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.llama_cpp_peer import MOST_TOKENS

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
WRITTEN_TOKENS = 64


def build(size: str) -> Any:
    """The larger has the shape of Qwen2.5-0.5B, and seeded weights."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

    if size == "135M":
        return AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    torch.manual_seed(0)
    sizes = {"vocab_size": 151936, "hidden_size": 896, "intermediate_size": 4864}
    counts = {"num_hidden_layers": 24, "num_attention_heads": 14, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, **counts, tie_word_embeddings=True)).eval()


class Vitrify:
    def __init__(self, size: str, scheme: str | None, threads: int) -> None:
        import torch

        import vitrify

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        self.model = vitrify.compile(
            build(size), quantization=scheme, require_full_compilation=True
        )

    def logits(self, tokens: Sequence[int], start: int = 0, kept: int = 1) -> NDArray[np.float32]:
        import torch
        from transformers import DynamicCache

        if start == 0:
            self._cache = DynamicCache(config=self.model.config)
        ids = torch.tensor([tokens])
        output = self.model(ids, cache=self._cache, logits_to_keep=kept)
        result: NDArray[np.float32] = output.logits.numpy()[0]
        return result


class Timed:
    """An engine within its worker."""

    def __init__(self, engine: Callable[..., Any], *arguments: Any) -> None:
        self._engine = engine(*arguments)

    def read(self, tokens: Sequence[int]) -> float:
        """This and the next two give tokens a second."""
        start = time.perf_counter()
        self._engine.logits(tokens[:MOST_TOKENS])
        return MOST_TOKENS / (time.perf_counter() - start)

    def write(self, tokens: Sequence[int]) -> float:
        self._engine.logits(tokens[:2])
        start = time.perf_counter()
        for position in range(2, 2 + WRITTEN_TOKENS):
            self._engine.logits([tokens[position]], position)
        return WRITTEN_TOKENS / (time.perf_counter() - start)

    def generate(self, tokens: Sequence[int]) -> float:
        import torch

        start, count = time.perf_counter(), WRITTEN_TOKENS
        prompt = torch.tensor([tokens[:2]])
        self._engine.model.generate(
            prompt, do_sample=False, min_new_tokens=count, max_new_tokens=count
        )
        return count / (time.perf_counter() - start)

    def perplexity(self, tokens: Sequence[int]) -> float:
        losses = []
        for first in range(0, len(tokens) - MOST_TOKENS + 1, MOST_TOKENS):
            window = tokens[first : first + MOST_TOKENS]
            scores = self._engine.logits(window, 0, MOST_TOKENS)[:-1]
            scores = scores - scores.max(1, keepdims=True)
            chosen = scores[np.arange(len(scores)), window[1:]]
            losses.append(np.mean(np.log(np.exp(scores).sum(1)) - chosen))
        return math.exp(np.mean(losses))
