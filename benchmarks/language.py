"""Times language models at 8 and 4 bits beside llama.cpp, with the perplexity of each.

As in `llama-bench`, a prompt has 512 tokens, and writing starts from an empty cache and is given
its tokens. The text is that of Python's `help`, by the Python Software Foundation.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from benchmarks.engines import environment
from benchmarks.language_engines import PRETRAINED, Timed, Vitrify, build
from benchmarks.llama_cpp_peer import MOST_TOKENS, LlamaCpp, write_gguf
from vitrify.tools.sweep.rounds import sample
from vitrify.tools.sweep.worker import Worker

MODELS = ("135M", "0.5B")
PEERS = {"int8dq": "q8_0", "int4dq-32": "q4_0", "int4dq": "q4_0"}
"""For each of Vitrify's schemes, llama.cpp's."""
TIMEOUT_SECONDS = 3600


def public_tokens(count: int) -> list[int]:
    """Windows from all over the text."""
    from transformers import AutoTokenizer

    text = "\n".join(dict.fromkeys(topics.values()))
    tokens = AutoTokenizer.from_pretrained(PRETRAINED)(text, verbose=False).input_ids
    starts = np.linspace(0, len(tokens) - MOST_TOKENS, max(count // MOST_TOKENS, 1), dtype=int)
    return [token for start in starts for token in tokens[start : start + MOST_TOKENS]]


def compare(size: str, tokens: list[int], rounds: int, threads: int, folder: Path) -> None:
    source = folder / f"{size}.gguf"
    write_gguf(build(size), source)
    engines: dict[str, tuple[Any, ...]] = {
        name: (LlamaCpp, source, name) for name in PEERS.values()
    }
    engines |= {name: (Vitrify, size, name) for name in PEERS}
    variables = environment(threads, folder)
    workers = {name: Worker(folder / "log", variables, TIMEOUT_SECONDS) for name in engines}
    tasks = {name: ("read", "write", "generate")[: 2 + (name in PEERS)] for name in engines}
    try:
        for name, worker in workers.items():
            worker.create(Timed, *engines[name], threads)
        speeds = sample(
            workers, rounds + 1, lambda name: [workers[name].call(x, tokens) for x in tasks[name]]
        )
        medians = {
            (name, task): statistics.median(each[position] for each in later)
            for name, (_, *later) in speeds.items()
            for position, task in enumerate(tasks[name])
        }
        for name, worker in workers.items():
            cells = [f"{medians[name, task]:.1f}" for task in tasks[name]]
            for i, task in enumerate(("read", "write") if name in PEERS else ()):
                cells[i] += f" ({medians[name, task] / medians[PEERS[name], task]:.2f})"
            cells += [""] * (name not in PEERS)
            cells += [f"{worker.call('perplexity', tokens):.2f}" if size == "135M" else ""]
            print(f"| {size} | `{name}` | {' | '.join(cells)} |", flush=True)
    finally:
        for worker in workers.values():
            worker.close()


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append", help="default: both")
    parser.add_argument("--rounds", type=int, default=3, help="after one that compiles")
    parser.add_argument("--tokens", type=int, default=50176, help="of text, for the perplexity")
    options = parser.parse_args()
    tokens = public_tokens(options.tokens)
    print("| model | scheme | reading, tokens/s | writing | `generate` | perplexity |")
    print("|---|---|--:|--:|--:|--:|")
    for size in options.model or MODELS:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            compare(size, tokens, options.rounds, torch.get_num_threads(), Path(folder).resolve())


if __name__ == "__main__":
    main()
