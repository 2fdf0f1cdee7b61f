"""docTR's detector and recogniser: from resized pictures to their logits."""

import json
import types
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.export import Dim

import vitrify


def export(model: Any, _: None = None, /, **options: Any) -> vitrify.Program:
    """An `OCRPredictor` gives the entries `detect` and `recognize`, and one of its models one."""
    predictors = [getattr(model, name, None) for name in ("det_predictor", "reco_predictor")]
    models = [each.model for each in predictors if each is not None] or [model]
    entries, files = {}, {}
    for each in models:
        if hasattr(each, "vocab"):
            files["vocabulary.json"] = json.dumps(list(each.vocab))
        entries["recognize" if hasattr(each, "vocab") else "detect"] = _export_model(each, options)
    return vitrify.combine(entries, files=files)


def _export_model(model: Any, options: dict[str, Any]) -> vitrify.Program:
    pictures = torch.rand(1, *model.cfg["input_shape"], generator=torch.Generator().manual_seed(0))
    shapes = [{0: Dim("batch", min=1)}]
    with mock.patch.object(model, "exportable", True):
        return vitrify.export(
            types.MethodType(_read, model), (pictures,), dynamic_shapes=shapes, **options
        )


def _read(model: Any, pictures: Tensor) -> dict[str, Tensor]:
    mean, deviation = (torch.tensor(model.cfg[name]).view(-1, 1, 1) for name in ("mean", "std"))
    return {"logits": model((pictures - mean) / deviation)["logits"]}
