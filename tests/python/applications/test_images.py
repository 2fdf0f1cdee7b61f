"""Pipelines from a prompt and a seed to pixels, against diffusers' own call."""

import diffusers
import numpy as np
import pytest
import torch
from shipped import saved, vitrify_run, without_pytorch

import vitrify
from tests.python.pipelines import seeded_pipelines
from vitrify.applications import schedulers

SCHEDULERS = """
    DDIM DDPM PNDM EulerDiscrete EulerAncestralDiscrete HeunDiscrete DPMSolverMultistep
    UniPCMultistep DEISMultistep LCM
"""


def drawn(pipe, prompt, **settings):
    return seeded_pipelines.draw(pipe, prompt, **settings).permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize("name", ["stable_diffusion", "sdxl", "pixart_sigma"])
def test_a_pipeline_draws_diffusers_pixels_without_pytorch(name, tmp_path):
    pipe = getattr(seeded_pipelines, name)()
    if name == "stable_diffusion":  # This one draws noise at each step.
        pipe.scheduler = diffusers.EulerAncestralDiscreteScheduler(beta_end=0.002)
    settings = {"max_sequence_length": 24} if name == "pixart_sigma" else {}
    program = vitrify.export_application(pipe, num_inference_steps=3, **settings)
    path, expected = saved(program, tmp_path), drawn(pipe, "A red fox", num_inference_steps=3)

    images = without_pytorch(path, "program.seed(0)('A red fox')")["images"]
    np.testing.assert_allclose(images, expected, atol=1e-4)
    vitrify_run("run", path, "--text", "A red fox", "--seed", 0, "-o", tmp_path / "images.npy")
    np.testing.assert_allclose(np.load(tmp_path / "images.npy"), expected, atol=1e-4)

    negative = drawn(pipe, "A red fox", negative_prompt="snow", num_inference_steps=3)
    assert np.abs(negative - expected).max() > 1e-3
    images = program.seed(0)("A red fox", negative_prompt="snow")["images"]
    np.testing.assert_allclose(images, negative, atol=1e-4)
    assert np.abs(program("A red fox")["images"] - expected).max() > 1e-2


@pytest.mark.parametrize("name", SCHEDULERS.split())
def test_a_scheduler_is_a_table(name):
    scheduler = getattr(diffusers, f"{name}Scheduler").from_config({"clip_sample": False})
    table = schedulers.tabulate(scheduler, 5)
    outputs = torch.randn(len(table.timesteps), 1, 4, 8, 8)

    torch.manual_seed(1)
    scheduler.set_timesteps(5)
    latents = torch.randn(1, 4, 8, 8) * scheduler.init_noise_sigma
    for timestep, output in zip(scheduler.timesteps, outputs, strict=True):
        scheduler.scale_model_input(latents, timestep)
        latents = scheduler.step(output, timestep, latents).prev_sample

    torch.manual_seed(1)
    terms = torch.stack([*(torch.randn(1, 4, 8, 8) for _ in range(table.noises)), *outputs])
    actual = torch.tensordot(table.weights[-1], terms, 1)
    assert (actual - latents).norm() <= 1e-4 * latents.norm()


def test_what_cannot_be_shipped_is_refused_with_what_would_work():
    pipe = seeded_pipelines.stable_diffusion()
    pipe.scheduler = diffusers.DDIMScheduler(clip_sample=True)
    with pytest.raises(vitrify.CompilationError, match="clip_sample"):
        vitrify.export_application(pipe, num_inference_steps=3)
    pipe.safety_checker = torch.nn.Identity()
    with pytest.raises(vitrify.CompilationError, match="safety_checker = None"):
        vitrify.export_application(pipe)
    with pytest.raises(vitrify.CompilationError, match=r"vitrify\.combine"):
        vitrify.export_application(seeded_pipelines.upscaler())


@torch.no_grad()
def test_a_vae_encodes_and_samples():
    vae, picture = seeded_pipelines.vae(), torch.randn(1, 3, 16, 16)
    program = vitrify.export(lambda x: vae.encode(x).latent_dist.sample(), (picture,))
    torch.manual_seed(5)
    torch.testing.assert_close(program.seed(5)(picture), vae.encode(picture).latent_dist.sample())
