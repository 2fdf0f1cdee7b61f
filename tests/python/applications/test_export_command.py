"""What `vitrify export` makes of a library's folder."""

import numpy as np
import pytest
import torch
import transformers

import vitrify
from tests.python.pipelines import seeded_pipelines
from vitrify.tools.cli import main


def export(model, folder, *flags, status=0):
    output = folder / "model.vitrify"
    assert main(["export", str(model), "-o", str(output), *map(str, flags)]) == status
    return None if status else vitrify.load(output)


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    pipe, folder = seeded_pipelines.sdxl(), tmp_path_factory.mktemp("pipeline")
    pipe.save_pretrained(folder)
    return pipe, folder


def test_a_language_model_is_whole_unless_told(tmp_path, capsys):
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, n_positions=32)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained(tmp_path)
    export(tmp_path, tmp_path, status=2)
    assert "no tokenizer" in capsys.readouterr().err

    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.save_pretrained(tmp_path)
    tokens = model.generate(**tokenizer("Hello", return_tensors="pt"), max_new_tokens=5)[0, 1:]
    assert export(tmp_path, tmp_path).generate("Hello", max_tokens=5) == tokenizer.decode(tokens)

    dynamic = "--dynamic", "input_ids:1=1..8"
    export(tmp_path, tmp_path, *dynamic, status=2)
    assert "--forward" in capsys.readouterr().err
    port = export(tmp_path, tmp_path, *dynamic, "--forward").inputs[0]
    assert port.opt_shape == port.max_shape == (1, 8)
    export(tmp_path, tmp_path, "--height", 8, status=2)
    assert "--height is for a pipeline" in capsys.readouterr().err


def test_sentence_transformers_pooling_comes_along(tmp_path):
    vectors = export("sentence-transformers/all-MiniLM-L6-v2", tmp_path)(["a", "b c"])["embeddings"]
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), [1, 1], atol=1e-5)


def test_a_pipeline(pipeline, tmp_path):
    pipe, folder = pipeline
    settings = {"height": 24, "width": 40, "num_inference_steps": 2, "guidance_scale": 1}
    program = export(
        folder, tmp_path, *(f"--{k.replace('_', '-')}={x}" for k, x in settings.items())
    )
    expected = seeded_pipelines.draw(pipe, "a fox", **settings).permute(0, 2, 3, 1)
    np.testing.assert_allclose(program.seed(0)("a fox")["images"], expected, atol=1e-4)


@torch.no_grad()
def test_the_parts_of_a_pipeline(pipeline, tmp_path):
    pipe, folder = pipeline
    assert export(folder / "text_encoder", tmp_path).inputs[0].shape == (1, 77)
    assert export(folder / "unet", tmp_path).outputs[0].shape == (1, 4, 16, 16)
    latents = torch.randn(1, 4, 16, 16)
    actual = export(folder / "vae", tmp_path)(latents).sample
    torch.testing.assert_close(actual, pipe.vae.decode(latents).sample)
