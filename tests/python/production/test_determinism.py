"""Results are the same to the bit, from run to run and for any number of threads."""

import re

import pytest
import torch
from checks import compile_fully
from serving import build, each_kind, frozen, run_python, save_perceptron
from torch import nn
from torch.nn import functional

import vitrify
from vitrify import _core
from vitrify.schemes import SCHEMES

THREADS = (1, 2, 7)


class EverySkeleton(nn.Module):
    def __init__(self):
        super().__init__()
        self.winograd = nn.Conv2d(64, 64, 3, padding=1)
        self.strided = nn.Conv2d(64, 32, 3, stride=2)
        self.depthwise = nn.Conv2d(64, 64, 5, groups=64)
        self.linear = nn.Linear(2048, 512)

    def forward(self, image, index):
        rows, heads = image.view(-1, 2048), image.view(1, 4, -1, 32)[:, :, :256]
        return (
            (self.winograd(image), self.strided(image), self.depthwise(image)),
            (self.linear(rows), self.linear(rows[:1]), rows @ rows.T),
            functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True),
            functional.scaled_dot_product_attention(heads[:, :, :1], heads, heads),
            (image.sum(), rows.sum(0), rows.var(1), rows.softmax(1), rows.cumsum(1)),
            (functional.group_norm(image, 2), functional.avg_pool2d(image, 3)),
            (rows.index_add(0, index, rows), rows.index_put((index,), rows, accumulate=True)),
            rows.round().sort(1).indices,
        )


def assert_same_for_any_threads(served, *inputs):
    results = []
    for count in THREADS:
        torch.set_num_threads(count)
        results += [served(*inputs), served(*inputs)]
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


@each_kind
def test_every_skeleton_of_kernel(kind):
    model = EverySkeleton().requires_grad_(False)
    inputs = torch.randn(1, 64, 64, 64), torch.randint(5, (128,))
    served = build(kind, model, *inputs)
    assert_same_for_any_threads(served, *inputs)
    if kind == "compiled":
        steps = _core.time_steps(lambda: served(*inputs))
        shared = {
            re.match("[a-z]+( input)?", kernel)[0] for kernel, tasks, *_ in steps if tasks > 1
        }
        assert shared == {"loops", "tile", "attention", "winograd input", "winograd", "sort"}


@pytest.mark.parametrize("kind", [pytest.param("compiled", marks=pytest.mark.slow), "program"])
@pytest.mark.parametrize("scheme", [*SCHEMES, "sparse"])
def test_every_scheme_from_the_encoding_of_its_weights_on(kind, scheme):
    model, x = frozen(nn.Linear(512, 512)), torch.randn(64, 512)
    options = {"sparsify": True} if scheme == "sparse" else {"quantization": scheme}
    if scheme == "sparse":
        model[0].weight[:, ::2] = 0
    elif SCHEMES[scheme].is_static:
        options["calibration"] = [x]
    served = build(kind, model, x, most_rows=64, **options)

    def prepare_and_call():
        if kind == "compiled":
            vitrify.refresh(model)
        else:
            served.refit(model.state_dict())
        return served(x), served(x[:2])

    assert_same_for_any_threads(prepare_and_call)


def test_another_process_gives_the_same_bits_with_a_cache_or_without(tmp_path):
    source = """
        import sys, numpy, vitrify

        x = numpy.arange(4096, dtype="float32").reshape(64, 64) / 4096
        print(vitrify.load(sys.argv[1])(x).tobytes().hex())
    """
    save_perceptron(path := tmp_path / "model.vitrify")
    expected = vitrify.load(path)(torch.arange(4096.0).view(64, 64) / 4096).numpy().tobytes().hex()
    assert run_python(source, path, OMP_NUM_THREADS=3) == expected
    assert run_python(source, path, OMP_NUM_THREADS=1, VITRIFY_CACHE_MB=0) == expected


@pytest.mark.parametrize("scheme", [None, "int8dq", "int4dq", "int4wo", "bfloat16"])
def test_the_plan_for_many_cores_is_finer_and_gives_the_same_bits(scheme, monkeypatch):
    dtype = torch.bfloat16 if scheme == "bfloat16" else torch.float32
    model = EverySkeleton().requires_grad_(False).to(dtype)
    inputs = torch.randn(1, 64, 16, 32, dtype=dtype), torch.randint(5, (16,))
    results, tasks = [], []
    for cores in (1, 64):
        monkeypatch.setenv("VITRIFY_CORES", str(cores))
        torch.compiler.reset()
        compiled = compile_fully(model, quantization=None if scheme == "bfloat16" else scheme)
        results.append(compiled(*inputs))
        tasks.append(sum(step[1] for step in _core.time_steps(lambda f=compiled: f(*inputs))))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert tasks[1] > tasks[0]
