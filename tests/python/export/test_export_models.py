"""Whole models export to the backend's kernels, and run anywhere without PyTorch."""

import re

import pytest
import torch
from checks import compile_fully, relative_error
from exports import Call, assert_agrees, rows, run_without_torch, stage
from torch import nn
from torch.nn import functional

import vitrify
from benchmarks import workloads
from vitrify import _core
from vitrify.tools.cli import main

TOLERANCE = 1e-4

X86 = "sse4", "avx2", "avx2_vnni", "avx512", "avx512_vnni", "avx512_bf16", "avx512_amx"
CEILINGS = X86 if _core.host_isa() in X86 else ("neon", "neon_dot", "neon_i8mm")


def mixed():
    def forward(model, x):
        x = functional.interpolate(
            model.norm(model.conv(x)).relu_(), scale_factor=2, mode="bilinear"
        )
        x = model.recurrent(x.flatten(2).transpose(1, 2))[0][:, None]
        return functional.scaled_dot_product_attention(x, x, x)

    parts = {"conv": nn.Conv2d(3, 8, 3), "norm": nn.BatchNorm2d(8)}
    return Call(forward, recurrent=nn.LSTM(8, 8, batch_first=True), **parts), (
        torch.randn(2, 3, 5, 5),
    )


def operations(folder):
    """The calls of the captured graph, but for those that move nothing."""
    names = re.findall(r"torch\.ops\.(\S+?)\(", stage(folder, "captured"))
    return sorted(name for name in names if not re.search("view|alias|detach", name))


@torch.no_grad()
def test_an_exported_model_has_the_backends_operations_and_kernels(tmp_path):
    model, inputs = mixed()
    compile_fully(model, debug=tmp_path / "compiled")(*inputs)
    (segment,) = vitrify.statistics().records[-1].segments
    vitrify.export(model, inputs, debug=tmp_path / "exported").save(tmp_path / "model.vitrify")
    assert operations(tmp_path / "exported") == operations(tmp_path / "compiled")
    report = _core.Model(_core.Archive.open(tmp_path / "model.vitrify"), 1).report
    assert (report.steps, report.kernels) == (segment.report.steps, segment.report.kernels)


def test_a_recurrent_layer_serves_any_length():
    model = nn.LSTM(3, 4, bidirectional=True)
    program = vitrify.export(model, (rows(1, 4, 9, 2, 3),))
    assert_agrees(program, model, torch.randn(7, 2, 3))


@torch.no_grad()
def test_a_file_saved_under_one_instruction_set_runs_under_each_other(tmp_path, monkeypatch):
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.Flatten(), nn.Linear(256, 24)).eval()
    x, files = torch.randn(2, 16, 6, 6), set()
    found = set()
    for ceiling in CEILINGS:
        monkeypatch.setenv("VITRIFY_ISA", ceiling)
        found.add(_core.host_isa())
    for isa in found:
        monkeypatch.setenv("VITRIFY_ISA", isa)
        program = vitrify.export(model, (x,), quantization={"2": "int8wo"})
        program.save(tmp_path / "model.vitrify")
        files.add((tmp_path / "model.vitrify").read_bytes())
    assert len(files) == 1
    for isa in found:
        output, used = run_without_torch(tmp_path, (x,), VITRIFY_ISA=isa)
        assert used == isa
        assert relative_error(output, program(x)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", workloads.WORKLOADS)
@torch.no_grad()
def test_a_workload_runs_without_pytorch(name, tmp_path):
    model, inputs = workloads.build(name)
    vitrify.export(model, inputs).save(tmp_path / "model.vitrify")
    try:
        for each in [inputs, (-inputs[0],)] if name == "branchy" else [inputs]:
            assert relative_error(run_without_torch(tmp_path, each)[0], model(*each)) <= TOLERANCE
    finally:
        (tmp_path / "model.vitrify").unlink()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Bert", "Llama"])
@torch.no_grad()
def test_a_transformer_serves_any_batch_and_length(family):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 50}
    config = getattr(transformers, f"{family}Config")(
        num_hidden_layers=1, max_position_embeddings=16, **sizes
    )
    model = getattr(transformers, f"{family}Model")(config).eval()
    spec = vitrify.Input(min_shape=(1, 1), opt_shape=(1, 16), max_shape=(4, 16), dtype=torch.int64)
    program = vitrify.export(
        model, (), {"input_ids": spec, "attention_mask": spec, "use_cache": False}
    )
    for shape in ((1, 1), (3, 7)):
        given = {"input_ids": torch.randint(50, shape), "attention_mask": torch.ones(shape).long()}
        given["attention_mask"][0, 4:] = 0
        actual, expected = (f(**given).last_hidden_state for f in (program, model))
        assert relative_error(actual, expected) <= TOLERANCE


def example():
    return nn.Linear(32, 2), (torch.randn(1, 32),)


def test_the_command_exports_a_function_and_a_pt2_file(tmp_path, capsys):
    output, model = str(tmp_path / "model.vitrify"), f"{__file__}:example"
    flags = ["--dynamic", "input:0=1..8", "--quantization", "int8sq", "--calibration"]
    assert main(["export", model, "-o", output, *flags]) == 0
    assert vitrify.load(output).inputs[0].max_shape == (8, 32)
    assert "output output: float32[" in capsys.readouterr().out

    layer, inputs = example()
    torch.export.save(torch.export.export(layer, inputs), tmp_path / "model.pt2")
    assert main(["export", str(tmp_path / "model.pt2"), "-o", output]) == 0
    assert_agrees(vitrify.load(output), layer, *inputs)

    assert main(["export", model, "-o", output, "--dynamic", "x:0=1..8"]) == 2
    assert "the tensors are input" in capsys.readouterr().err
    assert main(["export", model, "-o", output, "--dynamic", "input:1=1..64"]) == 1
    assert "should vary" in capsys.readouterr().err
    assert main(["export", str(tmp_path / "absent.pt2"), "-o", output]) == 2


def test_the_command_does_not_replace_its_input(tmp_path, capsys):
    path = tmp_path / "model.pt2"
    torch.export.save(torch.export.export(*example()), path)
    (tmp_path / "link").symlink_to(path)
    before = path.read_bytes()
    for output in (path, tmp_path / "link"):
        assert main(["export", str(path), "-o", str(output)]) == 2
        assert "would replace" in capsys.readouterr().err
    assert path.read_bytes() == before


def test_the_command_takes_all_that_the_tokenizer_makes(tmp_path):
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cup", "of", "tea"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 16}
    model = BertModel(BertConfig(vocab_size=9, num_hidden_layers=1, num_attention_heads=2, **sizes))
    model.eval().save_pretrained(tmp_path)
    tokenizer, output = BertTokenizer.from_pretrained(tmp_path), str(tmp_path / "model.vitrify")
    ranges = ["--dynamic", "input_ids:0=1..4", "--dynamic", "input_ids:1=1..16"]
    assert main(["export", str(tmp_path), "-o", output, *ranges]) == 0
    batch = tokenizer(["a cup of tea", "tea"], padding=True, return_tensors="pt")
    torch.testing.assert_close(vitrify.load(output)(**batch)[0], model(**batch)[0])
