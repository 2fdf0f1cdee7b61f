"""What Vitrify knows of model libraries: how to export a whole use of one of their models.

Each module is built from `vitrify.export` and `vitrify.combine`, as a user's own may be.
"""

import importlib
from collections.abc import Mapping
from typing import Any

from vitrify.runtime.program import Program

_BY_CLASS = {
    "sentence_transformers.SentenceTransformer": "embeddings",
    "diffusers.DiffusionPipeline": "images",
    "torchvision.GeneralizedRCNN": "detection",
    "doctr.OCRPredictor": "ocr",
    "doctr.BaseModel": "ocr",
    "doctr.RecognitionModel": "ocr",
    "transformers.WhisperForConditionalGeneration": "speech",
    "transformers.GenerationMixin": "text",
}
"""The first that a model derives from names its module here."""


def kind_of(model: object) -> str | None:
    bases = {f"{c.__module__.partition('.')[0]}.{c.__name__}" for c in type(model).__mro__}
    return next((kind for name, kind in _BY_CLASS.items() if name in bases), None)


def export(model: Any, beside: Any, options: Mapping[str, Any]) -> Program:
    if (kind := kind_of(model)) is None:
        raise TypeError(
            f"Vitrify knows no application of a {type(model).__name__}. vitrify.export takes any "
            "module with example inputs, and vitrify.combine joins several in one file"
        )
    module = importlib.import_module(f"{__name__}.{kind}")
    program: Program = module.export(model, beside, **options)
    return program
