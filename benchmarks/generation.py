"""Times transformers' greedy `generate` beside eager, after other models have run in the process.

python -m benchmarks.generation
"""

import argparse
import copy
import statistics
import time
from typing import Any

import torch
import transformers
from torch import Tensor

import vitrify
from vitrify.tools.sweep.rounds import sample

PROMPTS = (
    "Glass is made from",
    "A compiler turns a program into",
    "The oldest city in all of the world is",
)
EARLIER_MODELS = {
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "distilbert/distilgpt2": "AutoModelForCausalLM",
}
WARMING_TOKENS = 4


def generate(model: Any, prompt: Any, tokens: int) -> tuple[Tensor, float]:
    start = time.perf_counter()
    output = model.generate(**prompt, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
    return output, time.perf_counter() - start


def warm(name: str, kind: str) -> tuple[Any, Any, Any]:
    """The eager model, a compiled copy that has met two prompts, and a third prompt."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    *prompts, unseen = (tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS)
    eager = getattr(transformers, kind).from_pretrained(name)
    compiled = vitrify.compile(copy.deepcopy(eager))
    graphs = vitrify.statistics().graphs
    seconds = [generate(compiled, prompt, WARMING_TOKENS)[1] for prompt in prompts]
    print(
        f"{name}: {vitrify.statistics().graphs - graphs} graphs; "
        f"first request {seconds[0]:.1f} s, second {seconds[1]:.1f} s"
    )
    return eager, compiled, unseen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--alone", action="store_true", help="run no other model first")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()

    for name, kind in ({} if arguments.alone else EARLIER_MODELS).items():
        warm(name, kind)
    eager, compiled, prompt = warm(arguments.model, "AutoModelForCausalLM")

    before = vitrify.statistics()
    models = {"eager": eager, "vitrify": compiled}
    runs = sample(models, arguments.rounds, lambda x: generate(models[x], prompt, arguments.tokens))
    rates = {name: [arguments.tokens / seconds for _, seconds in runs[name]] for name in models}
    if not all(torch.equal(tokens, runs["eager"][0][0]) for tokens, _ in runs["vitrify"]):
        raise SystemExit("The tokens differ from eager's.")
    after = vitrify.statistics()
    if after.runs - before.runs < arguments.rounds * arguments.tokens:
        raise SystemExit("Some steps did not run compiled code.")

    medians = {engine: statistics.median(samples) for engine, samples in rates.items()}
    for engine, samples in rates.items():
        print(
            f"{engine:8} {medians[engine]:6.1f} tokens/s ({min(samples):.1f} to {max(samples):.1f})"
        )
    print(
        f"{medians['vitrify'] / medians['eager']:.2f}x on {torch.get_num_threads()} threads, with "
        f"{after.graphs - before.graphs} recompiles while timing and {after.fallbacks} fallbacks"
    )


if __name__ == "__main__":
    main()
