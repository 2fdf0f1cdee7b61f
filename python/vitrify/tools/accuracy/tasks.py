"""How each kind of model is run on a data set."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vitrify.execution.comparison import leaves
from vitrify.tools.accuracy import files
from vitrify.tools.cli import UsageError, models

WINDOW = 512
"""The most tokens of a sample."""
LEAST_AREA = 0.3
"""The share of a picture that a random crop keeps, so that it mostly still shows the subject."""


class Kind(Enum):
    """What a row of the answer is."""

    NEXT_TOKEN = auto()
    SCORES = auto()
    VECTOR = auto()


@dataclass(frozen=True)
class Task:
    model: Any
    samples: Callable[[str], Iterator[models.Example]]
    """The calls for a data set. They are the same each time."""
    predicts_text: bool = False
    gives_scores: bool = False
    """Whether an answer that is a bare tensor scores labels."""

    def calibration(self, data: str) -> Callable[[Any], object]:
        """The option of that name."""
        if not (samples := list(self.samples(data))):
            raise UsageError(f"{data} holds no samples")

        def run(model: Any) -> None:
            for sample in samples:
                model(*sample.args, **sample.kwargs)

        return run

    def answer(self, sample: models.Example) -> tuple[Kind, Tensor]:
        """As a matrix, without the rows of padding."""
        torch.manual_seed(0)
        with torch.no_grad():
            output = self.model(*sample.args, **sample.kwargs)
        mask = sample.kwargs.get("attention_mask")

        kind = Kind.SCORES if self.gives_scores else Kind.VECTOR
        if getattr(output, "logits", None) is not None:
            kind, output = Kind.NEXT_TOKEN if self.predicts_text else Kind.SCORES, output.logits
        elif (states := getattr(output, "last_hidden_state", None)) is not None:
            if mask is not None and mask.shape == states.shape[:-1]:
                output = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
            else:
                output = states.mean(1) if states.dim() == 3 else states
        floats = (x for x in leaves(output) if isinstance(x, Tensor) and x.is_floating_point())
        if (first := next(floats, None)) is None or not first.numel():
            raise UsageError("the model gives no tensor of floats to compare")
        rows = torch.atleast_2d(first).float()
        if kind is Kind.VECTOR:
            return kind, rows.flatten(1)
        if mask is not None and mask.shape == rows.shape[:-1]:
            return kind, rows[mask.bool()]
        # A label for each pixel has the classes where an image has its channels.
        return kind, (rows.movedim(1, -1) if rows.dim() > 3 else rows).flatten(0, -2)


def task_for(name: str, crops: int) -> Task:
    example = models.load(name)
    model = example.model
    is_timm = hasattr(model, "pretrained_cfg")
    main_input = getattr(model, "main_input_name", None)
    # Such as `use_cache`, and a decoder's first token.
    others = {key: value for key, value in example.kwargs.items() if key != main_input}
    predicts_text = (
        main_input == "input_ids" and model.can_generate() and not model.config.is_encoder_decoder
    )

    def samples(data: str) -> Iterator[models.Example]:
        if models.names_function(data):
            return _from_function(model, data)
        if models.names_function(name):
            raise UsageError(f"give the samples for {name} as module:function too, not as {data}")
        if is_timm:
            pixels = _crops(Path(data), crops, _timm_transform(model))
            return (models.Example(model, (x,)) for x in pixels)
        if main_input == "pixel_values":
            inputs = _crops(Path(data), crops, _processor(name, model))
        elif main_input == "input_ids":
            inputs = _tokens(name, model, Path(data), predicts_text)
        else:
            raise UsageError(f"{name} takes neither text nor pictures; give module:function")
        return (models.Example(model, (), {main_input: x, **others}) for x in inputs)

    return Task(model, samples, predicts_text, is_timm)


def _from_function(model: Any, name: str) -> Iterator[models.Example]:
    torch.manual_seed(0)
    # All at once, or the seed of each call would reach the samples.
    for sample in list(models.find_function(name)()):
        if isinstance(sample, Mapping):
            yield models.Example(model, (), dict(sample))
        else:
            is_several = isinstance(sample, tuple | list)
            yield models.Example(model, tuple(sample) if is_several else (sample,))


def _tokens(name: str, model: Any, path: Path, in_windows: bool) -> Iterator[Tensor]:
    """Windows of the whole text, or else each line."""
    text = files.text_of(path)
    tokenizer = _beside_model("AutoTokenizer", name)
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", WINDOW)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(f"{name} holds no tokenizer; save one there with save_pretrained")
    # Some encoders keep their first two positions for padding.
    most = min(WINDOW, positions - (0 if in_windows else 2), tokenizer.model_max_length)
    if in_windows:
        ids = torch.tensor(tokenizer(text, verbose=False).input_ids, dtype=torch.int64)
        yield from (window[None].clone() for window in ids.split(most) if len(window) > 1)
    else:
        for line in filter(None, map(str.strip, text.split("\n"))):
            yield torch.tensor([tokenizer(line, truncation=True, max_length=most).input_ids])


def _beside_model(loader: str, name: str) -> Any:
    try:
        return getattr(models.library("transformers"), loader).from_pretrained(name)
    except (OSError, ValueError) as error:
        raise UsageError(f"{loader} cannot be loaded from {name}: {error}") from error


def _timm_transform(model: Any) -> Callable[[Any], Tensor]:
    data = models.library("timm.data")
    transform = data.create_transform(**data.resolve_model_data_config(model))
    return lambda picture: transform(picture)[None]


def _processor(name: str, model: Any) -> Callable[[Any], Tensor]:
    processor = _beside_model("AutoImageProcessor", name)
    return lambda picture: processor(picture, return_tensors="pt").pixel_values.to(model.dtype)


def _crops(path: Path, count: int, prepare: Callable[[Any], Tensor]) -> Iterator[Tensor]:
    """Each whole picture, and then seeded parts of it."""
    for file in files.picture_files(path):
        picture = files.picture(file)
        yield prepare(picture)
        generator = torch.Generator().manual_seed(0)
        for area, x, y in torch.rand(count - 1, 3, generator=generator).tolist():
            side = (LEAST_AREA + (1 - LEAST_AREA) * area) ** 0.5
            width, height = (max(round(side * each), 1) for each in picture.size)
            left, top = round(x * (picture.width - width)), round(y * (picture.height - height))
            yield prepare(picture.crop((left, top, left + width, top + height)))
