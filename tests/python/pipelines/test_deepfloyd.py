"""DeepFloyd's own stage objects, loaded from folders of small seeded weights."""

import copy
import importlib
import json
import sys
import types
from unittest import mock

import pytest
import seeded_pipelines
import torch
from checks import relative_error
from evidence import TOLERANCE, compile_fully, only_compiled_work, run_example
from PIL import Image

import vitrify

T5_WIDTH = 4096
"""The stages hold an embedding of the empty prompt, which is this wide."""

LATE_STEPS = "3,0,0,0"
"""Three steps in the schedule's last quarter, over which two runs may be left to themselves."""

WHOLE_SCHEDULE = "5"
"""Its first step divides the UNet's output by 5e-5. If eager's own outputs are moved by one unit in
the last place, its image moves by about 1e-4, so runs over this schedule are kept in step."""

UNET = {
    "model_channels": 32,
    "out_channels": 6,
    "num_res_blocks": 1,
    "channel_mult": "1,1,1",
    "image_size": 64,
    "attention_resolutions": [],
    "activation": "gelu",
    "encoder_dim": T5_WIDTH,
    "encoder_channels": 32,
    "att_pool_heads": 64,
    "num_head_channels": 16,
    "use_scale_shift_norm": True,
    "resblock_updown": True,
}


class Filter:
    """Stands in for the CLIP model that the package downloads on import, to screen its images."""

    def eval(self):
        return self

    def encode_image(self, images):
        return torch.zeros(len(images), 768)


@pytest.fixture(scope="module")
def stages():
    with pytest.MonkeyPatch.context() as patch:
        clip = types.SimpleNamespace(load=lambda *_, **__: (Filter(), None))
        patch.setitem(sys.modules, "clip", clip)
        # The package scripts one small function, and PyTorch no longer can.
        patch.setattr(torch.jit, "script", lambda function: function, raising=False)
        modules = importlib.import_module("deepfloyd_if.modules")
    # The filter's verdict on blank features would mean nothing.
    with (
        mock.patch.multiple(modules.IFBaseModule, p_threshold=2, w_threshold=2),
        torch.backends.cudnn.flags(),  # The stages change these.
        mock.patch.dict("os.environ"),
    ):
        yield modules


def save_unet(folder, is_upscaler=False):
    from deepfloyd_if.model import SuperResUNetModel, UNetModel

    params = UNET | {"in_channels": 6 if is_upscaler else 3}
    model = SuperResUNetModel(None, **params) if is_upscaler else UNetModel(**params)
    for weight in model.parameters():
        if not weight.any():  # The last layer of each block starts at zero, and would hide it.
            torch.nn.init.normal_(weight, std=0.05)
    folder.mkdir(exist_ok=True)
    (folder / "config.yml").write_text(json.dumps({"params": params}))
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return str(folder)


def save_t5(folder):
    seeded_pipelines.t5(T5_WIDTH).save_pretrained(folder)
    seeded_pipelines.t5_tokenizer().save_pretrained(folder)
    return str(folder)


def dream(stage, embeddings, steps=LATE_STEPS, **inputs):
    images, _ = stage.embeddings_to_image(
        t5_embs=embeddings, sample_timestep_respacing=steps, seed=0, progress=False, **inputs
    )
    return images


def assert_dreams_alike(stage, twin, first, second):
    """The second prompt must refill the UNet's cache, and compile nothing."""
    dream(stage, **first)
    with only_compiled_work():
        actual = [dream(stage, **second), dream(stage, **first)]
    expected = [dream(twin, **second), dream(twin, **first)]
    assert relative_error(*expected) > 10 * TOLERANCE
    assert relative_error(torch.cat(actual), torch.cat(expected)) <= TOLERANCE
    if isinstance(stage.model, torch.nn.Module):
        assert_takes_each_step_alike(stage, twin, second)


def assert_takes_each_step_alike(stage, twin, inputs):
    """Each output of the compiled UNet is judged, and then replaced by eager's."""
    outputs, timesteps, errors = [], [], []

    def correct(module, arguments, output):
        expected = outputs[len(errors)]
        timesteps.append(int(arguments[1][0]))
        errors.append(relative_error(output, expected))
        return expected

    with twin.model.register_forward_hook(lambda *call: outputs.append(call[-1].clone())):
        expected = dream(twin, steps=WHOLE_SCHEDULE, **inputs)
    with stage.model.register_forward_hook(correct), only_compiled_work():
        actual = dream(stage, steps=WHOLE_SCHEDULE, **inputs)
    assert (timesteps[0], timesteps[-1]) == (999, 0)
    assert 0 < max(errors) <= TOLERANCE
    assert torch.equal(actual, expected)


def prompts(**inputs):
    return [{"embeddings": torch.randn(1, 77, T5_WIDTH), **inputs} for _ in range(2)]


@pytest.mark.slow
def test_the_first_stage_refills_its_cache_for_each_prompt(stages, tmp_path):
    stage = stages.IFStageI(save_unet(tmp_path), "cpu")
    twin = copy.deepcopy(stage)
    assert compile_fully(stage, fullgraph=True) is stage
    assert_dreams_alike(stage, twin, *prompts())
    assert list(vitrify.compiled_parts(stage)) == ["model.forward"]


@pytest.mark.slow
def test_the_second_stage_upscales_like_eager(stages, tmp_path):
    stage = stages.IFStageII(save_unet(tmp_path, is_upscaler=True), "cpu")
    twin = copy.deepcopy(stage)
    vitrify.compile(stage)
    with pytest.warns(vitrify.FallbackWarning, match="randn"):
        assert_dreams_alike(stage, twin, *prompts(low_res=torch.rand(1, 3, 8, 8)))


@pytest.mark.slow
def test_the_third_stage_holds_a_whole_pipeline(stages, tmp_path):
    seeded_pipelines.upscaler().save_pretrained(tmp_path)
    stage = stages.StableStageIII(str(tmp_path), "cpu", model_kwargs={"precision": "32"})
    twin = copy.deepcopy(stage)
    compile_fully(stage, fullgraph=True)
    inputs = {"embeddings": None, "steps": "3", "low_res": torch.rand(1, 3, 8, 8)}
    assert_dreams_alike(stage, twin, *({**inputs, "prompt": [text]} for text in ("glass", "sand")))
    assert {"model.unet.forward", "model.text_encoder.forward", "model.vae.decoder.forward"} <= set(
        vitrify.compiled_parts(stage)
    )


@pytest.mark.slow
def test_the_embedder_embeds_like_eager(stages, tmp_path):
    embedder = stages.T5Embedder("cpu", save_t5(tmp_path), torch_dtype=torch.float32)
    expected = embedder.get_text_embeddings(["a glass teapot"])
    compile_fully(embedder, fullgraph=True).get_text_embeddings(["sand"])
    with only_compiled_work():
        actual = embedder.get_text_embeddings(["a glass teapot"])
    assert relative_error(actual, expected) <= TOLERANCE


@pytest.mark.slow
def test_the_example_runs(stages, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.jit, "script", None, raising=False)  # To undo what the example sets.
    folders = save_t5(tmp_path / "t5"), save_unet(tmp_path / "unet")
    run_example("dream_with_deepfloyd.py", *folders, "--steps", 2, "--output", tmp_path / "a.png")
    assert Image.open(tmp_path / "a.png").size == (64, 64)
