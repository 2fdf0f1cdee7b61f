"""diffusers' pipelines: from a prompt and a seed to pixels, with the scheduler's loop."""

import inspect
import json
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import vitrify
from vitrify.applications import schedulers, tokenizers
from vitrify.errors import CompilationError, OptionError

_SETTINGS = ("height", "width", "num_inference_steps", "guidance_scale", "max_sequence_length")
"""The arguments of a pipeline's call that an export takes, and fixes."""

_TEXTS = {"prompt": "", "negative_prompt": "negative_"}
"""With what the names of their inputs start."""

Tokens = Mapping[str, Tensor]


class _Drawer(nn.Module):
    """Its modules have the pipeline's names. A subclass says how text conditions the denoiser."""

    TOKENIZERS: ClassVar[dict[str, str]] = {"tokenizer": "input_ids"}
    """With the input that each makes."""
    NORMALIZERS: ClassVar[list[dict[str, Any]]] = []
    HAS_MASK = False

    def __init__(self, pipe: Any, settings: Mapping[str, Any]) -> None:
        super().__init__()
        for name, part in pipe.components.items():
            if isinstance(part, nn.Module):
                self.add_module(name, part)
        self.denoiser_name = "unet" if hasattr(pipe, "unet") else "transformer"
        config, scale = getattr(pipe, self.denoiser_name).config, pipe.vae_scale_factor
        self.height = settings["height"] or config.sample_size * scale
        self.width = settings["width"] or config.sample_size * scale
        if self.height % scale or self.width % scale:
            raise OptionError(f"the height and the width must be multiples of {scale}")
        if getattr(config, "time_cond_proj_dim", None):
            raise CompilationError(
                "a program cannot yet give the guidance to the denoiser itself, as LCM's needs"
            )
        self.shape = (1, config.in_channels, self.height // scale, self.width // scale)
        self.guidance = settings["guidance_scale"]
        steps = settings["num_inference_steps"]
        table = schedulers.tabulate(pipe.scheduler, steps, isinstance(self, _PixArt) and steps == 1)
        self.noises = table.noises
        self.register_buffer("timesteps", table.timesteps, persistent=False)
        self.register_buffer("term_weights", table.weights, persistent=False)
        self.zeroes_empty_prompt = getattr(pipe.config, "force_zeros_for_empty_prompt", False)

    def encode(self, tokens: Tokens, is_negative: bool) -> dict[str, Tensor]:
        raise NotImplementedError

    def denoise(self, latents: Tensor, timestep: Tensor, conditions: Tokens) -> Tensor:
        raise NotImplementedError

    def part(self, name: str) -> Any:
        return getattr(self, name)

    def forward(self, **tokens: Tensor) -> dict[str, Tensor]:
        conditions = self.encode(tokens, False)
        if self.guidance > 1:
            negative = self.encode(
                {
                    k.removeprefix("negative_"): x
                    for k, x in tokens.items()
                    if k.startswith("negative_")
                },
                True,
            )
            conditions = {name: torch.cat([negative[name], x]) for name, x in conditions.items()}
        weights, timesteps = self.part("term_weights"), self.part("timesteps")
        dtype, steps, noises = self.part(self.denoiser_name).dtype, len(timesteps), self.noises
        drawn = [torch.randn(self.shape) for _ in range(noises)]
        terms = torch.cat([*drawn, torch.zeros(steps, *self.shape[1:])])

        def add_up(row: Tensor, terms: Tensor) -> Tensor:
            return (row.view(-1, 1, 1, 1) * terms).sum(0, keepdim=True)

        def take_step(step: Tensor, terms: Tensor) -> tuple[Tensor, Tensor]:
            latents = add_up(weights.index_select(0, step), terms).to(dtype)
            timestep = timesteps.index_select(0, step)
            if self.guidance > 1:
                plain, guided = self.denoise(torch.cat([latents] * 2), timestep, conditions).chunk(
                    2
                )
                output = plain + self.guidance * (guided - plain)
            else:
                output = self.denoise(latents, timestep, conditions)
            return step + 1, terms.index_copy(0, step + noises, output.float())

        step = torch.zeros(1, dtype=torch.int64)
        if torch.compiler.is_exporting():
            step, terms = torch.while_loop(
                lambda step, _: step.sum() < steps, take_step, (step, terms)
            )
        else:
            for _ in range(steps):
                step, terms = take_step(step, terms)
        return {"images": self._decode(add_up(weights[-1], terms))}

    def _decode(self, latents: Tensor) -> Tensor:
        vae = self.part("vae")
        latents = latents / vae.config.scaling_factor
        if (
            isinstance(self, _StableDiffusionXL)
            and vae.config.latents_mean
            and vae.config.latents_std
        ):
            mean, deviation = (
                torch.tensor(x).view(-1, 1, 1)
                for x in (vae.config.latents_mean, vae.config.latents_std)
            )
            latents = latents * deviation + mean
        images: Tensor = vae.decode(latents.to(vae.dtype), return_dict=False)[0]
        return (images / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1).float()


class _StableDiffusion(_Drawer):
    def encode(self, tokens: Tokens, is_negative: bool) -> dict[str, Tensor]:
        if getattr(self.part("text_encoder").config, "use_attention_mask", False):
            raise CompilationError("a program cannot yet mask this pipeline's text encoder")
        return {"states": self.part("text_encoder")(tokens["input_ids"])[0]}

    def denoise(self, latents: Tensor, timestep: Tensor, conditions: Tokens) -> Tensor:
        noise: Tensor = self.part("unet")(
            latents, timestep, conditions["states"], return_dict=False
        )[0]
        return noise


class _StableDiffusionXL(_Drawer):
    TOKENIZERS: ClassVar = {"tokenizer": "input_ids", "tokenizer_2": "input_ids_2"}
    HAS_MASK = True

    def encode(self, tokens: Tokens, is_negative: bool) -> dict[str, Tensor]:
        first = self.part("text_encoder")(tokens["input_ids"], output_hidden_states=True)
        second = self.part("text_encoder_2")(tokens["input_ids_2"], output_hidden_states=True)
        states = torch.cat([first.hidden_states[-2], second.hidden_states[-2]], -1)
        conditions = {"states": states, "text_embeds": second[0]}
        if is_negative and self.zeroes_empty_prompt:
            # An empty text is only the two tokens around it.
            has_words = tokens["attention_mask"].sum() > 2
            conditions = {name: x.where(has_words, 0) for name, x in conditions.items()}
        size = [self.height, self.width]
        return conditions | {"time_ids": states.new_tensor([[*size, 0, 0, *size]])}

    def denoise(self, latents: Tensor, timestep: Tensor, conditions: Tokens) -> Tensor:
        added = {name: conditions[name] for name in ("text_embeds", "time_ids")}
        noise: Tensor = self.part("unet")(
            latents, timestep, conditions["states"], added_cond_kwargs=added, return_dict=False
        )[0]
        return noise


class _PixArt(_Drawer):
    NORMALIZERS: ClassVar = [
        {"type": "Lowercase"},
        {"type": "Strip", "strip_left": True, "strip_right": True},
    ]
    HAS_MASK = True

    def encode(self, tokens: Tokens, is_negative: bool) -> dict[str, Tensor]:
        mask = tokens["attention_mask"]
        states = self.part("text_encoder")(tokens["input_ids"], attention_mask=mask)[0]
        return {
            "states": states,
            "mask": mask,
            "resolution": states.new_tensor([[self.height, self.width]]),
            "aspect_ratio": states.new_tensor([[self.height / self.width]]),
        }

    def denoise(self, latents: Tensor, timestep: Tensor, conditions: Tokens) -> Tensor:
        output: Tensor = self.part("transformer")(
            latents,
            encoder_hidden_states=conditions["states"],
            encoder_attention_mask=conditions["mask"],
            timestep=timestep.expand(latents.shape[0]),
            added_cond_kwargs={name: conditions[name] for name in ("resolution", "aspect_ratio")},
            return_dict=False,
        )[0]
        return output[:, : latents.shape[1]]  # The rest is a variance.


_DRAWERS: dict[str, type[_Drawer]] = {
    "StableDiffusionPipeline": _StableDiffusion,
    "StableDiffusionXLPipeline": _StableDiffusionXL,
    "PixArtAlphaPipeline": _PixArt,
    "PixArtSigmaPipeline": _PixArt,
}


def export(pipe: Any, _: None = None, /, **options: Any) -> vitrify.Program:
    if (kind := _DRAWERS.get(type(pipe).__name__)) is None:
        raise CompilationError(
            f"Vitrify ships a whole {', '.join(_DRAWERS)}, but not a {type(pipe).__name__}. "
            "vitrify.export takes each of its models, and vitrify.combine joins them in one file."
        )
    for guard in ("safety_checker", "watermark"):
        if getattr(pipe, guard, None) is not None:
            raise CompilationError(
                f"a program cannot hold the pipeline's {guard}. To ship without it, set "
                f"pipe.{guard} = None, or give the command --without {guard}."
            )
    defaults = inspect.signature(pipe.__call__).parameters
    settings = {
        name: options.pop(name, defaults[name].default) for name in _SETTINGS if name in defaults
    }
    drawer = kind(pipe, settings)

    files, texts, example = {}, [], {}
    for name, tokens in kind.TOKENIZERS.items():
        tokenizer, file = getattr(pipe, name), f"{name}.json"
        length = settings.get("max_sequence_length", tokenizer.model_max_length)
        files[file] = tokenizers.carry(tokenizer, length, pads_fully=True, first=kind.NORMALIZERS)
        mask = "attention_mask" if kind.HAS_MASK and name == "tokenizer" else None
        for number, (text, prefix) in enumerate(list(_TEXTS.items())[: 1 + (drawer.guidance > 1)]):
            made = tokenizer(
                tokenizers.SAMPLES[number],
                padding="max_length",
                max_length=length,
                truncation=True,
                return_tensors="pt",
            )
            example[prefix + tokens] = made.input_ids
            if mask:
                example[prefix + mask] = made.attention_mask
            texts.append(
                {
                    "name": text,
                    "default": "" if prefix else None,
                    "tokenizer": file,
                    "tokens": prefix + tokens,
                    "mask": mask and prefix + mask,
                }
            )
    files["application.json"] = json.dumps({"texts": texts})
    return vitrify.combine({"draw": vitrify.export(drawer, (), example, **options)}, files=files)
