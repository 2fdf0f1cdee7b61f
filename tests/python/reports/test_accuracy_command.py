"""`vitrify accuracy`, on small models and data sets that are made here."""

import json
import math

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torch import nn

from vitrify.tools.accuracy import files
from vitrify.tools.accuracy.tasks import Task
from vitrify.tools.cli import main
from vitrify.tools.cli.models import Example

WORDS = ["[UNK]", "glass", "is", "made", "from", "sand", "verre", "brûlé"]
TEXT = "glass is made from sand\nverre brûlé is glass\n\nsand is sand\n" * 3


def measured(capsys, *arguments):
    assert main(["accuracy", *map(str, arguments), "--json=-", "--require-full-compilation"]) == 0
    return {row.pop("scheme"): row for row in json.loads(capsys.readouterr().out)}


def refusal(capsys, *arguments):
    assert main(["accuracy", *map(str, arguments)]) == 2
    return capsys.readouterr().err


def with_tokenizer(model, folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


def small_gpt2():
    sizes = {"vocab_size": len(WORDS), "n_embd": 32, "n_positions": 18, "initializer_range": 0.3}
    config = transformers.GPT2Config(n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config).eval()


@torch.no_grad()
def test_a_language_model_gets_the_perplexity_of_its_own_loss(tmp_path, capsys):
    folder = with_tokenizer(model := small_gpt2(), tmp_path / "model")
    (text := tmp_path / "text.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    rows = measured(capsys, folder, text, "--quantization", "none,int4wo")

    ids = torch.tensor([WORDS.index(word) for word in TEXT.split()]).view(2, 18)
    expected = math.exp(model(ids, labels=ids).loss)
    assert rows["eager"]["count"] == 36
    assert rows["eager"]["perplexity"] == pytest.approx(expected, rel=1e-5)
    assert rows["none"]["rise"] == pytest.approx(0, abs=1e-5)
    assert rows["int4wo"]["rise"] == pytest.approx(
        rows["int4wo"]["perplexity"] / expected - 1, abs=1e-5
    )
    assert abs(rows["int4wo"]["rise"]) > 1e-4


def unpadded():
    return [{"input_ids": torch.tensor([[1, 2, 3, 4, 5]])}]


def padded():
    ids = torch.tensor([[1, 2, 3, 4, 5, 0, 0, 0]])
    return [{"input_ids": ids, "attention_mask": (ids > 0).long()}]


def test_padding_is_not_scored(tmp_path, capsys):
    small_gpt2().save_pretrained(tmp_path)
    short, long = (
        measured(capsys, tmp_path, f"{__name__}:{name}", "--quantization", "none")["eager"]
        for name in ("unpadded", "padded")
    )
    assert long["count"] == short["count"] == 5
    assert long["perplexity"] == pytest.approx(short["perplexity"], rel=1e-5)
    (text := tmp_path / "text.txt").write_text(TEXT)
    assert "tokenizer" in refusal(capsys, tmp_path, text).lower()


class Segmenter(nn.Conv2d):
    def forward(self, x):
        return transformers.modeling_outputs.SemanticSegmenterOutput(logits=super().forward(x))


def test_a_segmenter_has_a_label_for_each_pixel():
    model, x = Segmenter(3, 5, 1), torch.randn(1, 3, 4, 6)
    _, rows = Task(model, iter).answer(Example(model, (x,)))
    assert torch.equal(rows.argmax(1), model(x).logits.argmax(1).flatten())


def test_an_encoder_gets_a_vector_for_each_line(tmp_path, capsys):
    sizes = {"vocab_size": len(WORDS), "hidden_size": 32, "intermediate_size": 32}
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    folder = with_tokenizer(transformers.BertModel(config), tmp_path / "model")
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts/a.txt").write_text(TEXT)
    (tmp_path / "texts/._a.txt").write_bytes(b"\0\5\26\7")
    row = measured(capsys, folder, tmp_path / "texts", "--quantization", "int8wo")["int8wo"]
    assert row.keys() == {"count", "least_cosine", "sqnr"}
    assert row["count"] == 9 and row["least_cosine"] > 0.999 and 30 < row["sqnr"] < 100


def noise(height=40, width=60):
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


def test_a_classifier_gets_crops_of_each_picture(tmp_path, capsys):
    timm.models.save_for_hf(
        timm.create_model("test_resnet"), tmp_path / "model", safe_serialization=True
    )
    for name in ("data/a.JPG", "data/more/b.png", "others/c.webp"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(noise()).save(tmp_path / name)
    (tmp_path / "data/Thumbs.db").write_text("no picture")
    options = "--quantization", "int8sq", "--calibration", tmp_path / "others", "--crops", 3
    row = measured(capsys, tmp_path / "model", tmp_path / "data", *options)["int8sq"]
    assert row["count"] == 6 and 0 <= row["same_label"] <= 1 and 20 < row["sqnr"] < 100

    (tmp_path / "data/cut.png").write_bytes((tmp_path / "data/more/b.png").read_bytes()[:200])
    assert "cut.png cannot be read" in refusal(capsys, tmp_path / "model", tmp_path / "data")


def test_a_picture_is_read_upright_and_at_any_depth(tmp_path):
    (turned := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(noise())).save(tmp_path / "turned.png", exif=turned)
    assert np.array_equal(files.picture(tmp_path / "turned.png"), noise())
    Image.fromarray(noise()[..., 0] * np.uint16(257)).save(tmp_path / "deep.png")
    assert np.array_equal(files.picture(tmp_path / "deep.png").getchannel(1), noise()[..., 0])


def perceptron():
    return nn.Sequential(nn.Linear(64, 16)), (torch.randn(4, 64),)


def samples():
    for _ in range(3):
        yield torch.randn(4, 64)


def labelled():
    return [(torch.randn(4, 64), torch.arange(4))]


def nothing():
    return []


def test_a_function_gives_the_samples_of_any_model(capsys):
    assert main(["accuracy", f"{__name__}:perceptron", f"{__name__}:samples"]) == 0
    table = capsys.readouterr().out
    assert "of 12 answers" in table
    assert 35 < float(next(line for line in table.split("\n") if "int8dq" in line).split()[-1]) < 60


def test_what_cannot_be_measured_is_named(tmp_path, capsys):
    folder, own = with_tokenizer(small_gpt2(), tmp_path / "model"), f"{__name__}:perceptron"
    (wide := tmp_path / "wide.txt").write_text(TEXT, encoding="utf-16")
    (empty := tmp_path / "empty.txt").touch()
    assert "wide.txt cannot be read as text in UTF-8" in refusal(capsys, folder, wide)
    assert "no samples" in refusal(capsys, folder, empty)
    assert "no file or folder" in refusal(capsys, folder, tmp_path / "absent")
    assert "needs text files" in refusal(capsys, folder, folder)
    assert "needs sample inputs" in refusal(capsys, folder, empty, "--quantization", "int8sq")
    assert "would replace the data set" in refusal(capsys, folder, wide, "--json", wide)
    assert "as module:function too" in refusal(capsys, own, empty)
    assert "no samples" in refusal(capsys, own, f"{__name__}:nothing")
    assert "its arguments alone" in refusal(capsys, own, f"{__name__}:labelled")
