"""Writes the samples of a new file format: `python write_samples.py FOLDER`.

Each NAME.vitrify has the inputs of one call in NAME.inputs.safetensors, and eager PyTorch's answers
in NAME.outputs.safetensors, after the seed 0. A released format's samples are never written again.
"""

import json
import string
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

import vitrify


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.depthwise = nn.Conv2d(8, 8, 3, stride=2, groups=8)
        self.head = nn.Linear(8, 5)

    def forward(self, images):
        x = F.pad(self.stem(images), (1, 1, 1, 1), mode="replicate")
        x = F.max_pool2d(self.depthwise(x), 3, 2, 1)
        scores = self.head(x.mean((2, 3)))
        return {"scores": scores.softmax(1), "best": scores.topk(2).indices}


class Text(nn.Module):
    """It has tied weights, state, and weights of 16 bits."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 16)
        self.mix = nn.Linear(16, 48).bfloat16()
        self.head = nn.Linear(16, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("seen", torch.ones(11))

    def forward(self, tokens, *, scale):
        length = tokens.shape[1]
        x = self.embed(tokens) + torch.arange(length)[:, None].sin() / length
        q, k, v = F.linear(F.layer_norm(x, (16,)), self.mix.weight.float()).chunk(3, -1)
        x = F.gelu(F.scaled_dot_product_attention(q, k, v, is_causal=True))
        self.seen.index_add_(0, tokens[0], torch.ones(length))
        return self.head(torch.cat([x[:, -1:], x], 1)) * scale + self.seen


def control(x, steps):
    if x.sum() > 0:
        x = x.tanh()
    start = torch.zeros((), dtype=torch.int64), x.clone()
    return torch.while_loop(lambda i, y: i < steps, lambda i, y: (i + 1, y * 1.5 - 1), start)[1]


def on_a_grid(scheme):
    """A layer whose weights the scheme holds exactly, so that eager's answer stays right."""
    values = {
        "int4wo-32": torch.arange(16.0),
        "fp6": torch.tensor([28, -14, 0.25, -3.5, 1, 0.0625]),
        "fp8wo": torch.tensor([448, -26, 0.5, -3.75, 1, 0.015625]),
        None: torch.tensor([3.0, 0, -2, 0]),
    }[scheme]
    layer = nn.Linear(96, 7)
    rows = [values.roll(row).repeat(96 // len(values)) * 2.0 ** -(row + 4) for row in range(7)]
    layer.weight.data = torch.stack(rows)
    return layer


class Quantized(nn.Module):
    def __init__(self):
        super().__init__()
        self.int4, self.fp6, self.fp8 = map(on_a_grid, ["int4wo-32", "fp6", "fp8wo"])

    def forward(self, x):
        return self.int4(x), self.fp6(x), self.fp8(x)


class Data(nn.Module):
    """It draws random numbers, and has a size that depends on data."""

    def __init__(self):
        super().__init__()
        self.bags = nn.EmbeddingBag(11, 4)

    def forward(self, tokens, offsets):
        means = self.bags(tokens, offsets)
        return (means + torch.randn_like(means))[means[:, 0] > 0]


def write_application(folder):
    """A program of several entries with a tokenizer, and the text that transformers generates."""
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    tokenizer = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=30, decoder_start_token_id=0, initializer_factor=8.0, **sizes
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    model.generation_config.no_repeat_ngram_size = 1
    folder.mkdir()
    vitrify.export_application(model, tokenizer).save(folder / "t5.vitrify")
    tokens = model.generate(**tokenizer("a cup of tea", return_tensors="pt"), max_new_tokens=8)
    text = tokenizer.decode(tokens[0], skip_special_tokens=True)
    (folder / "t5.json").write_text(json.dumps({"prompt": "a cup of tea", "text": text}) + "\n")


def samples():
    def ranged(*shapes, **more):
        names = ["min_shape", "opt_shape", "max_shape"]
        return vitrify.Input(**dict(zip(names, shapes, strict=True)), **more)

    images = ranged((1, 3, 8, 8), (2, 3, 16, 16), (4, 3, 32, 32))
    yield "vision", Vision(), {"images": torch.randn(3, 3, 13, 18)}, {"images": images}, {}
    tokens = ranged((1, 1), (1, 4), (1, 32), dtype=torch.int64)
    call = {"tokens": torch.randint(11, (1, 9)), "scale": torch.tensor(0.5)}
    yield "text", Text(), call, {"tokens": tokens}, {}
    yield "control", control, {"x": torch.rand(5), "steps": torch.tensor(3)}, {}, {}
    schemes = {"quantization": {"int4": "int4wo-32", "fp6": "fp6", "fp8": "fp8wo"}}
    yield "quantized", Quantized(), {"x": torch.randn(2, 96)}, {}, schemes
    yield "sparse", on_a_grid(None), {"input": torch.randn(2, 96)}, {}, {"sparsify": True}
    call = {"tokens": torch.arange(11), "offsets": torch.tensor([0, 1, 3, 3, 4, 6, 9])}
    yield "data", Data(), call, {}, {}


@torch.no_grad()
def main(folder):
    torch.manual_seed(0)
    folder.mkdir()
    for name, model, call, ranges, options in samples():
        if isinstance(model, nn.Module):
            model.eval()
        program = vitrify.export(model, (), call | ranges, **options)
        program.save(folder / f"{name}.vitrify")
        torch.manual_seed(0)
        answers = torch.utils._pytree.tree_leaves(model(**call))
        outputs = {port.name: y for port, y in zip(program.outputs, answers, strict=True)}
        save_file(call, folder / f"{name}.inputs.safetensors")
        save_file(outputs, folder / f"{name}.outputs.safetensors")
    write_application(folder / "applications")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
