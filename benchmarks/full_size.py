"""Guided steps of diffusion models at their real sizes, on the current default device."""

import torch
from torch import Tensor, nn

from benchmarks.workloads import Call, Workload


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
