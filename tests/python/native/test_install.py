"""What `cmake --install` gives, as a project outside the tree sees it."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from native_tools import BUILD, ROOT, call
from torch import nn

import vitrify

STRICT = "-Wall -Wextra -Wpedantic -Wconversion -Wshadow -Werror"


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It is moved once installed, as a package or a layer of an image would be."""
    folder = tmp_path_factory.mktemp("install")
    call("cmake", "--install", BUILD, "--prefix", folder / "staged")
    return (folder / "staged").rename(folder / "prefix")


@pytest.fixture(scope="module")
def library(prefix):
    (path,) = prefix.rglob("libvitrify.so")
    return path


def test_the_examples_build_and_agree_with_eager(prefix):
    shutil.copytree(ROOT / "examples/native", "source")
    call("cmake", "-S", "source", "-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    call("cmake", "--build", "build")

    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 10)).eval()
    images = vitrify.Input(min_shape=(1, 3, 4, 4), opt_shape=(2, 3, 4, 4), max_shape=(32, 3, 4, 4))
    vitrify.export(model, (images,)).save("model.vitrify")
    x = 10 * torch.randn(12, 3, 4, 4)
    expected = model(x).argmax(1).tolist()
    assert len(set(expected)) > 2

    for command in [("build/classify", "model.vitrify", 12), ("build/serve", "model.vitrify")]:
        assert list(map(int, call(*command, input=x.numpy().tobytes()).split())) == expected
    assert "1 to 32" in call("build/classify", "model.vitrify", 33, status=1)
    assert "missing.vitrify" in call("build/serve", "missing.vitrify", status=1)

    writer = ROOT / "tests/formats/2/applications/t5.vitrify"
    stored = json.loads(writer.with_suffix(".json").read_text())
    assert call("build/generate", writer, stored["prompt"], 8) == stored["text"] + "\n"
    assert "does not generate" in call("build/generate", "model.vitrify", "Hi", 8, status=1)

    table, texts = nn.EmbeddingBag(30, 4), ["cup", "tea", "mug"]
    tokens = vitrify.Input((3, 5), dtype=torch.int64, name="tokens")
    described = {"texts": [{"name": "text", "tokenizer": "tokenizer.json", "tokens": "tokens"}]}
    files = vitrify.load(writer).files | {"application.json": json.dumps(described)}
    embedder = vitrify.combine({"embed": vitrify.export(table, (tokens,))}, files=files)
    embedder.save("embedder.vitrify")
    vectors = table(torch.from_numpy(embedder.tokenize(texts)["tokens"])).detach()
    printed = call("build/embed", "embedder.vitrify", *texts).split()
    np.testing.assert_allclose(list(map(float, printed)), vectors[1:] @ vectors[0], atol=1e-5)

    np.save("x.npy", x.numpy())
    shutil.copy(prefix / "bin/vitrify-run", "alone")
    call("./alone", "run", "model.vitrify", "x.npy", "-o", "y.npy")
    assert np.load("y.npy").argmax(1).tolist() == expected


@pytest.mark.parametrize(
    ("compiler", "flags", "header"),
    [("cc", "-xc -std=c99", "vitrify.h"), ("c++", "-xc++ -std=c++17", "vitrify.hpp")],
)
def test_a_header_compiles_alone_and_without_warnings(prefix, compiler, flags, header):
    source = f"#include <vitrify/{header}>\nvitrify_options options = VITRIFY_OPTIONS_INIT;\n"
    words = f"{flags} {STRICT} -fsyntax-only -".split()
    call(compiler, f"-I{prefix}/include", *words, input=source.encode())


def test_the_library_exports_the_header_and_nothing_else(prefix, library):
    header = (prefix / "include/vitrify/vitrify.h").read_text()
    declared = re.findall(r"^VITRIFY_(?:API|FALLIBLE) .*?(\w+)\(", header, re.MULTILINE)
    lines = call("nm", "--dynamic", "--defined-only", library).splitlines()
    symbols = {line.split()[-1] for line in lines} - {"VITRIFY_1", "VITRIFY_2"}
    versions = dict(symbol.split("@@") for symbol in symbols)
    assert versions.keys() == set(declared)
    assert (versions["vitrify_run"], versions["vitrify_call"]) == ("VITRIFY_1", "VITRIFY_2")


def test_the_library_needs_neither_llvm_nor_a_cpp_library(library):
    entries = call("readelf", "--dynamic", library)
    assert "soname: [libvitrify.so.1]" in entries
    needed = set(re.findall(r"Shared library: \[(lib[^.]+)", entries))
    system = {"libc", "libm", "libdl", "libpthread", "libgcc_s", "libz", "libzstd", "libtinfo"}
    assert "libc" in needed
    assert needed <= system
