"""diffusers' pipelines, small and seeded, against their uncompiled selves."""

import copy

import diffusers
import peft
import pytest
import seeded_pipelines
import torch
from checks import relative_error
from evidence import TOLERANCE, compile_fully, only_compiled_work, run_example
from PIL import Image
from seeded_pipelines import draw

import vitrify

TEXT = {"text_encoder.forward"}
DECODER = {"vae.post_quant_conv.forward", "vae.decoder.forward"}
PARTS = {
    "stable_diffusion": TEXT | DECODER | {"unet.forward"},
    "sdxl": TEXT | DECODER | {"unet.forward", "text_encoder_2.forward"},
    "pixart_sigma": TEXT | DECODER | {"transformer.forward"},
    "deepfloyd_if": TEXT | {"unet.forward"},
}


def with_twin(name):
    pipe = getattr(seeded_pipelines, name)()
    twin = copy.deepcopy(pipe)
    # SDXL asks for hidden states, and transformers takes a lock the first time that it is asked.
    assert compile_fully(pipe, fullgraph=name != "sdxl") is pipe
    return pipe, twin


def assert_draws_alike(pipe, twin, prompt, size=32, is_warm=False, **options):
    options |= {"height": size, "width": size}
    expected = draw(twin, prompt, **options)
    if not is_warm:
        draw(pipe, prompt, **options)
    with only_compiled_work():
        actual = draw(pipe, prompt, **options)
    assert expected.std() > 0.01
    assert relative_error(actual, expected) <= TOLERANCE
    return actual


def test_stable_diffusion_draws_like_eager_and_is_saved(tmp_path):
    pipe, twin = with_twin("stable_diffusion")
    image = assert_draws_alike(pipe, twin, "a glass teapot")
    pipe.save_pretrained(tmp_path)
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path)
    assert type(loaded) is type(pipe)
    assert relative_error(draw(loaded, "a glass teapot"), image) <= TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("name", PARTS)
def test_a_pipeline_serves_other_prompts_and_sizes(name):
    pipe, twin = with_twin(name)
    first = assert_draws_alike(pipe, twin, "a glass teapot")
    assert set(vitrify.compiled_parts(pipe)) == PARTS[name]
    second = assert_draws_alike(pipe, twin, "sand", is_warm=True)
    assert relative_error(second, first) > 10 * TOLERANCE
    assert_draws_alike(pipe, twin, "sand", size=48)
    assert_draws_alike(pipe, twin, "sand", size=64, is_warm=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stable_diffusion", "sdxl"])
def test_ordinary_use_compiles_each_part_twice(name):
    pipe, twin = with_twin(name)
    assert_draws_alike(pipe, twin, "sand")
    assert_draws_alike(pipe, twin, ["sand", "a glass teapot"], size=48)
    assert_draws_alike(pipe, twin, "sand", size=64, is_warm=True, guidance_scale=1.0)
    for kind in (diffusers.EulerDiscreteScheduler, diffusers.DDIMScheduler):
        for one in (pipe, twin):
            one.scheduler = kind.from_config(one.scheduler.config)
        assert_draws_alike(pipe, twin, ["a", "b", "c"], is_warm=True)


@pytest.mark.slow
def test_a_pipeline_made_from_a_compiled_one_compiles_the_vaes_encoder():
    pipes = [
        diffusers.StableDiffusionImg2ImgPipeline.from_pipe(pipe)
        for pipe in with_twin("stable_diffusion")
    ]
    assert_draws_alike(*pipes, "sand", image=torch.rand(1, 3, 32, 32), strength=1.0)
    assert "vae.encoder.forward" in vitrify.compiled_parts(pipes[0])


@pytest.mark.slow
def test_sdxl_widens_a_float16_vae_for_each_call():
    """The pipeline turns the VAE's weights to float32 to decode, and then back."""
    pipe, twin = with_twin("sdxl")
    seen = []
    pipe.vae.decoder.register_forward_pre_hook(lambda m, _: seen.append(m.conv_in.weight.dtype))
    for one in (pipe, twin):
        one.vae.half()
    first = assert_draws_alike(pipe, twin, "sand")
    with torch.no_grad():
        for one in (pipe, twin):
            one.vae.decoder.conv_out.weight.mul_(0.5)
    second = assert_draws_alike(pipe, twin, "sand", is_warm=True)
    assert relative_error(second, first) > 10 * TOLERANCE
    assert seen == [torch.float32] * 3 and pipe.vae.dtype == torch.float16


def save_lora(folder):
    pipe = seeded_pipelines.stable_diffusion()
    layers = {}
    for name, targets in (("unet", ["to_q", "to_v", "to_out.0"]), ("text_encoder", ["v_proj"])):
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        getattr(pipe, name).add_adapter(config)
        layers[f"{name}_lora_layers"] = peft.get_peft_model_state_dict(getattr(pipe, name))
    pipe.save_lora_weights(folder, **layers)
    return folder


def test_after_a_second_batch_no_size_and_no_scale_of_a_lora_compiles_again(tmp_path):
    lora = save_lora(tmp_path)
    pipe, twin = with_twin("stable_diffusion")
    for one in (pipe, twin):
        one.load_lora_weights(lora, adapter_name="style")
    assert_draws_alike(pipe, twin, ["sand", "a glass teapot"])
    assert_draws_alike(pipe, twin, "sand")
    whole = assert_draws_alike(pipe, twin, "sand", size=48, is_warm=True)
    for scale in (0.5, 1.0, 0.0, 1, 0.7):
        settings = {"size": 48, "is_warm": True, "cross_attention_kwargs": {"scale": scale}}
        scaled = assert_draws_alike(pipe, twin, "sand", **settings)
        assert (relative_error(scaled, whole) <= TOLERANCE) == (scale == 1)
    for one in (pipe, twin):
        one.set_adapters(["style"], [0.7])
    weighted = assert_draws_alike(pipe, twin, "sand", size=48, is_warm=True)
    assert relative_error(weighted, scaled) <= TOLERANCE


@pytest.mark.slow
def test_a_lora_is_loaded_fused_and_unloaded(tmp_path):
    lora = save_lora(tmp_path)
    pipe, twin = with_twin("stable_diffusion")

    def after(*steps, is_warm=False):
        for one in (pipe, twin):
            for step in steps:
                step(one)
        return assert_draws_alike(pipe, twin, "a glass teapot", is_warm=is_warm)

    def load(one):
        one.load_lora_weights(lora)

    kind = type(pipe)
    plain, loaded = after(), after(load)
    assert relative_error(loaded, plain) > 100 * TOLERANCE
    assert relative_error(after(kind.fuse_lora), loaded) <= TOLERANCE
    assert relative_error(after(kind.unfuse_lora, kind.unload_lora_weights), plain) <= TOLERANCE
    # This leaves the modules as they were, and changes only their weights, through `.data`.
    baked = after(load, kind.fuse_lora, kind.unload_lora_weights, is_warm=True)
    assert relative_error(baked, loaded) <= TOLERANCE


@pytest.mark.slow
def test_a_fused_lora_compiles_nothing_although_it_freezes_the_models(tmp_path):
    lora = save_lora(tmp_path)
    pipe, twin = with_twin("stable_diffusion")
    plain = assert_draws_alike(pipe, twin, "sand")
    assert pipe.unet.conv_in.weight.requires_grad
    for one in (pipe, twin):
        one.load_lora_weights(lora)
        one.fuse_lora()
        one.unload_lora_weights()
    assert not pipe.unet.conv_in.weight.requires_grad
    styled = assert_draws_alike(pipe, twin, "sand", is_warm=True)
    assert relative_error(styled, plain) > 100 * TOLERANCE


@pytest.mark.slow
def test_the_example_runs(tmp_path):
    seeded_pipelines.stable_diffusion().save_pretrained(tmp_path)
    run_example("draw_image.py", "--model", tmp_path, "--steps", 2, "--output", tmp_path / "a.png")
    assert Image.open(tmp_path / "a.png").size == (32, 32)
