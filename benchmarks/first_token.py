"""Times `vitrify-run generate` on SmolLM2-135M: its first token beside llama.cpp's, and later ones
beside its own kernels.

Vitrify's time starts before its process does. llama.cpp's starts once Python has loaded its
library, and it is given the prompt's tokens. The files are in the page cache.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import vitrify
from benchmarks.language_engines import PRETRAINED
from benchmarks.llama_cpp_peer import quantize, write_gguf
from benchmarks.startup import RUNNER
from vitrify import _core
from vitrify.runtime.generation import read_request
from vitrify.tools.sweep.rounds import interleave

PROMPT = "Once upon a time, in a village by the sea, there lived"
TOKENS = 48
PEERS = {None: None, "int8dq": "q8_0", "int4dq-32": "q4_0"}

LLAMA_CPP = """
import sys, time, pathlib, llama_cpp
from benchmarks.llama_cpp_peer import LlamaCpp
start = time.perf_counter()
engine = LlamaCpp(pathlib.Path(sys.argv[1]), None, int(sys.argv[2]))
engine.logits(list(map(int, sys.argv[3:]))).argmax()
print(time.perf_counter() - start)
"""


def generate(path: Path, cache: Path, threads: int) -> tuple[float, float]:
    """The seconds to the first token, and those of a later one."""
    command = [RUNNER, "generate", path, PROMPT, "--json", f"-n{TOKENS}", f"-t{threads}"]
    start, variables = time.perf_counter(), os.environ | {"VITRIFY_CACHE_DIR": str(cache)}
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, env=variables
    ) as process:
        assert process.stdout is not None
        process.stdout.readline()
        first = time.perf_counter() - start
        times = [json.loads(line)["seconds"] for line in process.stdout.read().splitlines()]
    return first, statistics.median(b - a for a, b in itertools.pairwise(times))


def in_kernels(program: vitrify.Program) -> float:
    request, _ = read_request(PROMPT, {"max_tokens": TOKENS}, torch.get_num_threads())
    generation = _core.Generation(program._model, program._application(), request)
    return statistics.median(
        [*filter(None, (generation.time_kernels() for _ in range(TOKENS)))][2:]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, threads = parser.parse_args().rounds, torch.get_num_threads()
    model = AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(PRETRAINED)
    tokens = list(map(str, tokenizer(PROMPT).input_ids))
    print("| scheme | llama.cpp, s | warm cache | empty cache | a token, ms | in kernels |")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_gguf(model, source := folder / "model.gguf", tokenizer)
        for scheme, theirs in PEERS.items():
            program = vitrify.export_application(model, tokenizer, quantization=scheme)
            program.save(path := folder / "model.vitrify")
            peer = [str(quantize(source, theirs) if theirs else source), str(threads), *tokens]
            os.sync()
            samples = defaultdict(list)
            for engine in itertools.chain(*interleave(["peer", "vitrify"], rounds)):
                if engine == "peer":
                    command = [sys.executable, "-c", LLAMA_CPP, *peer]
                    printed = subprocess.check_output(command, stderr=subprocess.DEVNULL)
                    samples["peer"].append(float(printed))
                    continue
                cache = Path(tempfile.mkdtemp(dir=folder))
                samples["cold"].append(generate(path, cache, threads)[0])
                first, later = generate(path, cache, threads)
                samples["warm"].append(first)
                samples["later"].append(later)
                samples["share"].append(in_kernels(program) / later)
            found = {key: statistics.median(each) for key, each in samples.items()}
            print(
                f"| {scheme or 'float32'} | {found['peer']:.2f} "
                f"| {found['warm']:.2f} ({found['warm'] / found['peer']:.1f}) "
                f"| {found['cold']:.2f} | {found['later'] * 1e3:.2f} | {found['share']:.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
