"""Times the first `generate` of a process: in eager, with an empty cache, and with a full one.

python -m benchmarks.first_generate
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
import transformers

import vitrify
from benchmarks.engines import environment
from benchmarks.generation import PROMPTS, generate
from vitrify.tools.sweep.worker import Worker

TIMEOUT_SECONDS = 1800


class Model:
    def __init__(self, name: str) -> None:
        transformers.logging.set_verbosity_error()
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._prompt = tokenizer(PROMPTS[0], return_tensors="pt")
        self._model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def first(self, compiles: bool, tokens: int) -> tuple[list[int], float]:
        start = time.perf_counter()
        if compiles:
            vitrify.compile(self._model, require_full_compilation=True)
        output, _ = generate(self._model, self._prompt, tokens)
        return output[0].tolist(), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=64)
    arguments = parser.parse_args()

    results = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        variables = environment(torch.get_num_threads(), folder)
        for state in ("eager", "cold", "cached"):
            worker = Worker(folder / "log", variables, TIMEOUT_SECONDS)
            try:
                worker.create(Model, arguments.model)
                results[state] = worker.call("first", state != "eager", arguments.tokens)
            finally:
                worker.close()
    expected, eager = results["eager"]
    for state, (tokens, seconds) in results.items():
        if tokens != expected:
            raise SystemExit("The tokens differ from eager's.")
        print(f"{state:8} {seconds:5.1f} s, {seconds / eager:.2f} of eager's")


if __name__ == "__main__":
    from benchmarks import first_generate  # Workers find `Model` by its module's name.

    first_generate.main()
