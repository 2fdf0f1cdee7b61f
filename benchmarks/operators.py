"""Times single operations beside eager, at sizes that models use, and checks their answers.

One operation gains nothing from fusion, so this finds the lowerings that are slow in themselves.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.exc import BackendCompilerFailed

import vitrify
from vitrify.tools.sweep.rounds import sample

ROUNDS = 7

CASES = """
    tokens + tokens.flip(0)
    tokens.transpose(1, 2).contiguous()
    F.gelu(tokens)
    tokens.abs() ** 0.3
    torch.atan2(tokens, tokens.flip(0))
    torch.fmod(tokens, 0.3)
    tokens.asinh()
    tokens.sinh()
    tokens.erfc()
    tokens.sin()
    tokens.tan()
    tokens.half()
    tokens.softmax(-1)
    tokens.softmax(1)
    tokens.logsumexp(-1)
    F.layer_norm(tokens, [768])
    F.normalize(tokens, dim=-1)
    tokens.sum(0)
    tokens.sum()
    tokens.var(-1)
    tokens.argmax(-1)
    tokens.argmax(1)
    tokens.cumsum(-1)
    tokens.cumsum(1)
    tokens.cummax(-1).values
    tokens.sort(-1).values
    scores.topk(50).values
    scores.sort().values
    scores.cumsum(-1)
    tokens.median(-1).values
    tokens.tril()
    tokens.roll(3, -1)
    tokens.repeat_interleave(2, -1)
    torch.cat([tokens, tokens], -1)
    torch.stack([tokens, tokens], -1)
    tokens.gather(-1, places)
    tokens.scatter(-1, places[..., :1], 1.0)
    tokens.scatter_add(-1, places, tokens)
    tokens.index_select(-1, places[0, 0])
    tokens.masked_fill(places < 100, 0)
    torch.bucketize(tokens, edges)
    torch.histc(tokens, 100, -3, 3)
    F.one_hot(places[0, :8], 768)
    F.embedding(ids, table)
    F.embedding_bag(ids.view(-1, 32), table, mode="sum")
    F.embedding_bag(ids, table, offsets, mode="mean")
    F.embedding_bag(ids, table, offsets, mode="max")
    table.index_add(0, ids[:8192], table[:8192])
    tokens @ tokens.mT
    table @ table[0]
    torch.cdist(tokens, tokens.flip(0))
    F.cross_entropy(scores, ids[:32])
    F.group_norm(images, 32)
    F.instance_norm(images)
    F.local_response_norm(images, 5)
    F.max_pool2d(images, 3, 2, 1)
    F.max_pool2d(images, 3, 2, 1, return_indices=True)[1]
    F.avg_pool2d(images, 2)
    F.adaptive_avg_pool2d(images, 7)
    F.adaptive_max_pool2d(images, 7)
    F.interpolate(images, scale_factor=2)
    F.interpolate(images, scale_factor=2, mode="bilinear")
    F.interpolate(images, size=(100, 100), mode="bicubic")
    F.interpolate(images, size=(24, 24), mode="bilinear", antialias=True)
    F.grid_sample(images, grid, align_corners=False)
    F.pixel_shuffle(images, 2)
    F.pad(images, (2, 2, 2, 2), mode="reflect")
    F.pad(images, (2, 2, 2, 2))
    images.contiguous(memory_format=torch.channels_last)
    F.unfold(images, 3, padding=1)
    F.fold(patches, (64, 64), 3, padding=1)
    F.fold(patches[:, :512, :1024], (64, 64), 2, stride=2)
    F.conv1d(tokens.mT, filters[:, :1, 0].repeat(6, 1, 1), groups=768)
    F.conv2d(images, filters, stride=2)
    F.conv2d(images, filters[:, :4], groups=32)
    F.conv_transpose2d(images, filters[:, :32], stride=2)
    F.conv3d(images.view(1, 16, 32, 64, 64), filters.view(-1, 16, 3, 3, 1)[:16])
"""


def operands() -> dict[str, Tensor]:
    torch.manual_seed(0)
    return {
        "tokens": torch.randn(8, 256, 768),
        "places": torch.randint(768, (8, 256, 768)),
        "scores": torch.randn(32, 50000),
        "edges": torch.linspace(-3, 3, 255),
        "table": torch.randn(50000, 128),
        "ids": torch.randint(50000, (32768,)),
        "offsets": torch.arange(0, 32768, 32),
        "images": torch.randn(4, 128, 64, 64),
        "grid": torch.rand(4, 64, 64, 2) * 2 - 1,
        "patches": torch.randn(2, 64 * 9, 64 * 64),
        "filters": torch.randn(128, 128, 3, 3) / 30,
    }


def seconds(function: Callable[..., Any], inputs: list[Tensor]) -> float:
    start = time.perf_counter()
    function(*inputs)
    return time.perf_counter() - start


def compare(expression: str, tensors: dict[str, Tensor]) -> list[float]:
    """Eager's time, and Vitrify's."""
    names = [name for name in tensors if name in expression]
    eager = eval(f"lambda {', '.join(names)}: {expression}", {"torch": torch, "F": nn.functional})
    compiled = vitrify.compile(eager, require_full_compilation=True, fullgraph=True)
    inputs = [tensors[name] for name in names]
    torch.testing.assert_close(
        compiled(*inputs), eager(*inputs), rtol=1e-3, atol=1e-2, equal_nan=True
    )
    times = sample([eager, compiled], ROUNDS, lambda function: seconds(function, inputs))
    return [statistics.median(times[function]) for function in (eager, compiled)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="time only the cases that hold one of these")
    words, tensors, gains = parser.parse_args().words or [""], operands(), []
    print("| operation | eager, ms | Vitrify | speed-up |\n|---|--:|--:|--:|")
    for expression in map(str.strip, CASES.strip().splitlines()):
        if any(word in expression for word in words):
            try:
                with torch.no_grad():
                    theirs, ours = compare(expression, tensors)
            except (vitrify.CompilationError, BackendCompilerFailed):
                print(f"| `{expression}` | | runs in PyTorch | |")
                continue
            gains.append(theirs / ours)
            print(
                f"| `{expression}` | {theirs * 1e3:.2f} | {ours * 1e3:.2f} | {gains[-1]:.2f} |",
                flush=True,
            )
    if gains:
        mean = math.exp(statistics.mean(map(math.log, gains)))
        print(
            f"\nGeometric mean {mean:.2f}; {sum(x < 1 for x in gains)} of {len(gains)} are slower."
        )


if __name__ == "__main__":
    main()
