"""The models on which a GPU is judged, at their real sizes, on the current default device."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks import workloads
from benchmarks.workloads import Call, Workload


def _batched(name: str, batch: int) -> Workload:
    model, inputs = workloads.build(name)
    return model, tuple(torch.cat([x] * batch) for x in inputs)


def _resized(name: str, side: int) -> Workload:
    model, (latents, *rest) = workloads.build(name)
    return model, (torch.randn(*latents.shape[:2], side, side), *rest)


def sdxl() -> Workload:
    """SDXL's UNet: one step of a 1024-pixel image."""
    from diffusers import UNet2DConditionModel

    unet = UNet2DConditionModel(
        sample_size=128,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(320, 640, 1280),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )

    def step(
        m: nn.Module, x: Tensor, t: Tensor, text: Tensor, pooled: Tensor, sizes: Tensor
    ) -> Tensor:
        conditions = {"text_embeds": pooled, "time_ids": sizes}
        result: Tensor = m(x, t, text, added_cond_kwargs=conditions, return_dict=False)[0]
        return result

    shapes = (2, 4, 128, 128), (2,), (2, 77, 2048), (2, 1280), (2, 6)
    return Call(unet, step).eval(), tuple(map(torch.rand, shapes))


def pixart_sigma() -> Workload:
    """PixArt-Sigma XL: one step of a 1024-pixel image."""
    from diffusers import PixArtTransformer2DModel

    transformer = PixArtTransformer2DModel(
        sample_size=128, caption_channels=4096, use_additional_conditions=False
    )

    def step(m: nn.Module, x: Tensor, t: Tensor, text: Tensor, mask: Tensor) -> Tensor:
        conditions = {"resolution": None, "aspect_ratio": None}
        result: Tensor = m(x, text, t, conditions, encoder_attention_mask=mask, return_dict=False)[
            0
        ]
        return result

    inputs = map(torch.rand, ((2, 4, 128, 128), (2,), (2, 300, 4096)))
    return Call(transformer, step).eval(), (*inputs, torch.ones(2, 300, dtype=torch.int64))


def llama_8b_token() -> Workload:
    """One token through a Llama 3 of eight billion weights."""
    return workloads.llama_token(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
    )


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "resnet50": partial(_batched, "resnet50", 1),
    "bert": partial(_batched, "bert", 1),
    "llm_token": partial(_batched, "llm_token", 1),
    "resnet50_64": partial(_batched, "resnet50", 64),
    "bert_64": partial(_batched, "bert", 64),
}
DIFFUSION: dict[str, Callable[[], Workload]] = {
    "sd_512": partial(_resized, "sd_unet", 64),
    "vae_1024": partial(_resized, "sd_vae", 128),
    "pixart_sigma": pixart_sigma,
    "sdxl": sdxl,
}
LARGE: dict[str, Callable[[], Workload]] = {"llama_8b_token": llama_8b_token}
"""Each takes a fifth of an H100's memory, so it is timed only by name."""
