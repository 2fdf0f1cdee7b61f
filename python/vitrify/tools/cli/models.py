"""Turns the MODEL of a command line into something to call, with example inputs."""

import contextlib
import functools
import importlib
import inspect
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from vitrify.tools.cli import UsageError

_TOKENS = 128
_CLIP_TOKENS = 77
_SOUND_SAMPLES = 16_000
_PROMPT = "a photograph of a cup of coffee"
_DENOISING_STEPS = 4
"""Enough for the denoiser to outweigh the encoders, as it does in real use."""


_BESIDE_THE_MAIN_INPUT = {"attention_mask": 1, "token_type_ids": 0, "pixel_mask": 1}
"""Each has this value at every position of an input that is not padded."""


@dataclass(frozen=True)
class Example:
    """A module, a pipeline or a function, and what to call it with."""

    model: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    alike: tuple[str, ...] = ()
    """Inputs that always have one shape, as the tokens and their mask do."""


def load(name: str, batch: int = 1, all_inputs: bool = False) -> Example:
    """Seeds PyTorch first, so that every process gets the same example. Raises `UsageError`.

    With `all_inputs`, a model of transformers gets all that its tokenizer or processor makes.
    """
    torch.manual_seed(0)
    if names_function(name):
        return _from_function(name, batch)
    if read_configuration(name, "model_index.json") is not None:
        return _repeated(_from_diffusers(name), batch)
    configuration = read_configuration(name, "config.json")
    if configuration is None:
        raise UsageError(
            f"{name!r} is neither a folder that holds a model nor a model that the Hugging Face "
            "hub will serve; give a name such as timm/resnet18.a1_in1k, or module:function"
        )
    if "model_type" in configuration:
        return _repeated(_from_transformers(name, configuration, all_inputs), batch)
    if "architecture" in configuration:
        return _repeated(_from_timm(name), batch)
    if configuration.get("_class_name") in ("UNet2DConditionModel", "AutoencoderKL"):
        return _repeated(_from_part_of_a_pipeline(name, configuration["_class_name"]), batch)
    raise _needs_a_function(name)


def names_function(name: str) -> bool:
    return ":" in name and not Path(name).exists()


def _needs_a_function(name: str) -> UsageError:
    return UsageError(
        f"Vitrify cannot make up inputs for {name!r}; write a function that returns (model, args) "
        "or (model, args, kwargs), and give it as module:function"
    )


def library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(f"this model needs {name}, which cannot be imported: {error}") from error


def find_file(name: str, file: str) -> Path | None:
    """In a folder, or else from the hub."""
    if Path(name).is_dir():
        return path if (path := Path(name, file)).is_file() else None
    hub = library("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(name, file))
    except (OSError, ValueError):
        return None


def read_configuration(name: str, file: str) -> dict[str, Any] | None:
    path = find_file(name, file)
    try:
        return dict(json.loads(path.read_text())) if path else None
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} does not hold a JSON object") from error


def class_of(configuration: dict[str, Any]) -> Any:
    """For a model of transformers."""
    transformers = library("transformers")
    (architecture, *_) = configuration.get("architectures") or ["AutoModel"]
    return getattr(transformers, architecture, transformers.AutoModel)


def _repeated(example: Example, batch: int) -> Example:
    """Repeats tensors along their first axis, and prompts."""

    def repeat(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: repeat(item) for key, item in value.items()}
        if isinstance(value, torch.Tensor) and value.dim() > 0:
            return torch.cat([value] * batch)
        is_prompts = isinstance(value, list) and all(isinstance(item, str) for item in value)
        return value * batch if is_prompts else value

    if batch == 1:
        return example
    kwargs = {key: repeat(value) for key, value in example.kwargs.items()}
    return Example(example.model, tuple(map(repeat, example.args)), kwargs, example.alike)


def _from_function(name: str, batch: int) -> Example:
    """A function with a parameter named `batch` makes its own batch."""
    function = find_function(name)
    makes_batch = "batch" in inspect.signature(function).parameters
    match function(batch=batch) if makes_batch else function():
        case (model, tuple() | list() as args) if callable(model):
            example = Example(model, tuple(args))
        case (model, tuple() | list() as args, dict() as kwargs) if callable(model):
            example = Example(model, tuple(args), kwargs)
        case _:
            raise UsageError(
                f"{name} must return (model, args) or (model, args, kwargs), where the model can "
                "be called and args is a tuple"
            )
    return example if makes_batch else _repeated(example, batch)


def find_function(name: str) -> Callable[..., Any]:
    where, _, function = name.rpartition(":")
    is_file = where.endswith(".py")
    if is_file and not Path(where).is_file():
        raise UsageError(f"there is no file {where}")
    folder = str(Path(where).resolve().parent) if is_file else os.getcwd()
    if folder not in sys.path:
        sys.path.insert(0, folder)
    found = getattr(library(Path(where).stem if is_file else where), function, None)
    if not callable(found):
        raise UsageError(f"{where} has no function {function!r}")
    return found  # type: ignore[no-any-return]


def _from_diffusers(name: str) -> Example:
    pipeline = library("diffusers").DiffusionPipeline.from_pretrained(name)
    pipeline.set_progress_bar_config(disable=True)
    accepted = inspect.signature(pipeline.__call__).parameters
    wanted = {"prompt": [_PROMPT], "num_inference_steps": _DENOISING_STEPS, "output_type": "np"}
    kwargs = {key: value for key, value in wanted.items() if key in accepted}
    if any(
        p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD and p.name not in kwargs
        for p in accepted.values()
    ):
        raise _needs_a_function(name)
    return Example(pipeline, (), kwargs)


def _from_part_of_a_pipeline(name: str, kind: str) -> Example:
    """Of a VAE it is the decoder, which is all that drawing needs."""
    model = getattr(library("diffusers"), kind).from_pretrained(name).eval()
    config, noise = model.config, functools.partial(torch.randn, 1, dtype=model.dtype)
    if kind == "AutoencoderKL":
        side = config.sample_size // 2 ** (len(config.block_out_channels) - 1)
        return Example(model.decode, (noise(config.latent_channels, side, side),))
    if config.class_embed_type or config.num_class_embeds or config.encoder_hid_dim:
        raise _needs_a_function(name)
    kwargs: dict[str, Any] = {
        "sample": noise(config.in_channels, config.sample_size, config.sample_size),
        "timestep": torch.full((1,), 500.0),
        "encoder_hidden_states": noise(_CLIP_TOKENS, config.cross_attention_dim),
    }
    if config.addition_embed_type == "text_time":
        width = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        kwargs["added_cond_kwargs"] = {"text_embeds": noise(width), "time_ids": noise(6)}
    return Example(model, (), kwargs)


def _from_timm(name: str) -> Example:
    source = "local-dir" if Path(name).is_dir() else "hf-hub"
    model = library("timm").create_model(f"{source}:{name}", pretrained=True).eval()
    return Example(model, (torch.randn(1, *model.pretrained_cfg["input_size"]),))


def _from_transformers(name: str, configuration: dict[str, Any], all_inputs: bool) -> Example:
    model = class_of(configuration).from_pretrained(name).eval()
    config, accepted = model.config, inspect.signature(model.forward).parameters
    kwargs: dict[str, Any] = {model.main_input_name: _input(name, model, model.main_input_name)}
    main, alike = kwargs[model.main_input_name], [model.main_input_name]
    for key in _preprocessed_names(name, model) if all_inputs else ():
        if key in _BESIDE_THE_MAIN_INPUT and key in accepted:
            shape = _shape_of_positions(model.main_input_name, main)
            kwargs[key] = torch.full(shape, _BESIDE_THE_MAIN_INPUT[key])
            alike += [key] if shape == main.shape else []
        elif key in accepted and key not in kwargs:
            kwargs[key] = _input(name, model, key)
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        kwargs["decoder_input_ids"] = torch.zeros(1, 1, dtype=torch.int64)
    if "use_cache" in accepted:
        kwargs["use_cache"] = False
    return Example(model, (), kwargs, tuple(alike))


def _preprocessed_names(name: str, model: Any) -> list[str]:
    """In a folder that holds the weights alone, a model of text still gets a mask."""
    transformers = library("transformers")
    for loader in (transformers.AutoProcessor, transformers.AutoTokenizer):
        with contextlib.suppress(Exception):
            maker = loader.from_pretrained(name, trust_remote_code=False)
            sound = getattr(maker, "feature_extractor", maker)
            if hasattr(sound, "sampling_rate"):  # Its tokenizer only decodes.
                return ["attention_mask"] if sound.return_attention_mask else []
            return sorted(maker.model_input_names, key=lambda key: key != "attention_mask")
    return ["attention_mask"] if model.main_input_name == "input_ids" else []


def _shape_of_positions(kind: str, main: torch.Tensor) -> tuple[int, ...]:
    """That of the main input, without its channels."""
    return main.shape if kind in ("input_ids", "input_values") else (len(main), *main.shape[2:])


def _input(name: str, model: Any, kind: str) -> torch.Tensor:
    config = model.config
    match kind:
        case "input_ids":
            text = config.get_text_config()
            length = min(
                _TOKENS, getattr(text, "max_position_embeddings", _TOKENS + 2) - _skipped(model)
            )
            return torch.randint(text.vocab_size, (1, length))
        case "pixel_values":
            vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
            size = getattr(vision, "image_size", 224)
            sides = size if isinstance(size, list | tuple) else (size, size)
            return torch.randn(1, getattr(vision, "num_channels", 3), *sides, dtype=model.dtype)
        case "input_features" if hasattr(config, "max_source_positions"):
            frames = 2 * config.max_source_positions
            return torch.randn(1, config.num_mel_bins, frames, dtype=model.dtype)
        case "input_values":
            return torch.randn(1, _SOUND_SAMPLES, dtype=model.dtype)
    raise _needs_a_function(name)


def _skipped(model: Any) -> int:
    """Some models, such as RoBERTa, keep their first positions for padding."""
    tables = (part for name, part in model.named_modules() if name.endswith("position_embeddings"))
    return next((x.padding_idx + 1 for x in tables if getattr(x, "padding_idx", None)), 0)
