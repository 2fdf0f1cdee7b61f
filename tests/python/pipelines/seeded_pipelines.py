"""The smallest diffusers pipelines that keep each architecture's kinds of layer."""

import string

import diffusers
import torch
import transformers

WIDTH = 32
"""Of the text encoders."""


def clip_tokenizer():
    letters = [letter + end for end in ("", "</w>") for letter in string.ascii_lowercase]
    words = ["<|startoftext|>", "!", "<|endoftext|>", *letters]
    vocabulary = {word: index for index, word in enumerate(words)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=24)


def clip(kind=transformers.CLIPTextModel):
    config = transformers.CLIPTextConfig(
        vocab_size=64,
        hidden_size=WIDTH,
        projection_dim=WIDTH,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=0,
        pad_token_id=1,
        eos_token_id=2,
    )
    return kind(config).eval()


def t5_tokenizer():
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    return transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)


def t5(width=WIDTH):
    config = transformers.T5Config(
        vocab_size=32,
        d_model=width,
        d_kv=8,
        d_ff=48,
        num_layers=2,
        num_heads=2,
        feed_forward_proj="gated-gelu",
    )
    return transformers.T5EncoderModel(config).eval()


def vae(levels=2, **config):
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * levels,
        up_block_types=("UpDecoderBlock2D",) * levels,
        block_out_channels=(16,) * levels,
        norm_num_groups=4,
        **config,
    ).eval()


def unet(**config):
    defaults = {
        "sample_size": 16,
        "block_out_channels": (16, 32),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
        "mid_block_type": None,
        "cross_attention_dim": WIDTH,
        "attention_head_dim": 4,
    }
    return diffusers.UNet2DConditionModel(**defaults | config).eval()


def ddim():
    return diffusers.DDIMScheduler(steps_offset=1, clip_sample=False, beta_end=0.002)


UNCHECKED = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}


def stable_diffusion():
    return diffusers.StableDiffusionPipeline(
        vae(), clip(), clip_tokenizer(), unet(), ddim(), **UNCHECKED
    )


def sdxl():
    denoiser = unet(
        cross_attention_dim=2 * WIDTH,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + WIDTH,
    )
    return diffusers.StableDiffusionXLPipeline(
        vae(),
        clip(),
        clip(transformers.CLIPTextModelWithProjection),
        clip_tokenizer(),
        clip_tokenizer(),
        denoiser,
        diffusers.EulerDiscreteScheduler(beta_end=0.002),
        add_watermarker=False,
    )


def pixart_sigma():
    transformer = diffusers.PixArtTransformer2DModel(
        sample_size=16,
        num_layers=2,
        num_attention_heads=2,
        attention_head_dim=8,
        cross_attention_dim=16,
        caption_channels=WIDTH,
        use_additional_conditions=False,
    )
    return diffusers.PixArtSigmaPipeline(t5_tokenizer(), t5(), vae(), transformer.eval(), ddim())


def deepfloyd_if():
    denoiser = unet(
        in_channels=3,
        out_channels=6,
        down_block_types=("ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D"),
        up_block_types=("SimpleCrossAttnUpBlock2D", "ResnetUpsampleBlock2D"),
        encoder_hid_dim=WIDTH,
        addition_embed_type="text",
        addition_embed_type_num_heads=2,
        cross_attention_norm="layer_norm",
        resnet_time_scale_shift="scale_shift",
        act_fn="gelu",
    )
    scheduler = diffusers.DDPMScheduler(
        beta_end=0.002, thresholding=True, sample_max_value=1.5, variance_type="learned_range"
    )
    return diffusers.IFPipeline(
        t5_tokenizer(), t5(), denoiser, scheduler, watermarker=None, **UNCHECKED
    )


def upscaler():
    denoiser = unet(in_channels=7, num_class_embeds=100)
    return diffusers.StableDiffusionUpscalePipeline(
        vae(levels=3, scaling_factor=0.08333),
        clip(),
        clip_tokenizer(),
        denoiser,
        diffusers.DDPMScheduler(),
        ddim(),
    )


def draw(pipe, prompt, **options):
    if isinstance(pipe, diffusers.PixArtSigmaPipeline):
        options |= {"use_resolution_binning": False, "max_sequence_length": 24}
    if isinstance(pipe, diffusers.PixArtSigmaPipeline | diffusers.IFPipeline):
        options |= {"clean_caption": False}
    pipe.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(0)
    steps = options.pop("num_inference_steps", 2)
    return pipe(
        prompt, num_inference_steps=steps, generator=generator, output_type="pt", **options
    ).images
