"""Loads a MODEL of the command line as `vitrify.export_application` takes it."""

from collections.abc import Callable
from typing import Any

from vitrify.tools.cli import UsageError, models

Loaded = tuple[Any, Any]
"""A model, and what goes beside it."""


def loader(name: str) -> Callable[[str], Loaded] | None:
    """None if the model is no more than a forward pass."""
    if models.names_function(name):
        return None
    if models.find_file(name, "model_index.json"):
        return load_pipeline
    if models.find_file(name, "modules.json"):
        return _load_sentence_transformer
    configuration = models.read_configuration(name, "config.json") or {}
    if "model_type" not in configuration:
        return None
    can_generate = getattr(models.class_of(configuration), "can_generate", None)
    return _load_generator if can_generate and can_generate() else None


def load_pipeline(name: str) -> Loaded:
    return models.library("diffusers").DiffusionPipeline.from_pretrained(name), None


def _load_sentence_transformer(name: str) -> Loaded:
    return models.library("sentence_transformers").SentenceTransformer(name, device="cpu"), None


def _load_generator(name: str) -> Loaded:
    transformers = models.library("transformers")
    # Without these, transformers makes up a tokenizer that knows no word.
    if not any(models.find_file(name, f"tokenizer{end}.json") for end in ("", "_config")):
        raise UsageError(
            f"{name} has no tokenizer to generate with; save one beside the model, or add "
            "--forward for its forward pass alone"
        )
    kind = models.class_of(models.read_configuration(name, "config.json") or {})
    takes_text = kind.main_input_name == "input_ids"
    beside = transformers.AutoTokenizer if takes_text else transformers.AutoProcessor
    return kind.from_pretrained(name).eval(), beside.from_pretrained(name)
