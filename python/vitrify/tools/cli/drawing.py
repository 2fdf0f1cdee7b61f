"""What a pipeline is asked to draw: its resolution, steps and prompt."""

import dataclasses
import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from vitrify.tools.cli import UsageError

if TYPE_CHECKING:
    from vitrify.tools.cli.models import Example

_STEPS = "num_inference_steps"
_FLAGS = {
    "width": "--resolution",
    "height": "--resolution",
    _STEPS: "--steps",
    "prompt": "--prompt",
}


@dataclass(frozen=True)
class Drawing:
    """Each is None if it is left to the example, or is not known."""

    width: int | None = None
    height: int | None = None
    steps: int | None = None
    prompt: str | None = None

    @property
    def resolution(self) -> str | None:
        return f"{self.width}x{self.height}" if self.width and self.height else None

    def __str__(self) -> str:
        words = {
            f"{self.resolution} pixels": self.resolution,
            f"{self.steps} step{'s' * (self.steps != 1)}": self.steps,
            f"the prompt {self.prompt!r}": self.prompt,
        }
        return ", ".join(text for text, value in words.items() if value is not None)


def apply(drawing: Drawing, example: "Example", batch: int) -> "Example":
    """Raises `UsageError` if the model's call has no such parameter."""
    if drawing == Drawing():
        return example
    parameters, args, kwargs = _parameters(example), list(example.args), dict(example.kwargs)
    given = _arguments(example)
    wanted: dict[str, Any] = dict(zip(_FLAGS, dataclasses.astuple(drawing), strict=True))
    if drawing.prompt is not None and not isinstance(prompts := given.get("prompt"), str):
        wanted["prompt"] = [drawing.prompt] * (len(prompts) if prompts else batch)
    for name, value in wanted.items():
        if value is None:
            continue
        if name not in parameters:
            raise UsageError(f"{_FLAGS[name]} is for a pipeline, and this model takes no {name!r}")
        if name in given and name not in kwargs:
            args[list(parameters).index(name)] = value
        else:
            kwargs[name] = value
    return dataclasses.replace(example, args=tuple(args), kwargs=kwargs)


def describe(example: "Example", output: Any) -> Drawing:
    """What a call drew. It is empty for a model that is no pipeline."""
    if _STEPS not in (parameters := _parameters(example)):
        return Drawing()
    values = {name: x.default for name, x in parameters.items()} | _arguments(example)

    def read(name: str, kind: type) -> Any:
        value = values.get(name)
        value = value[0] if isinstance(value, list) and value else value
        return value if isinstance(value, kind) else None

    height, width = read("height", int), read("width", int)
    # A pipeline may choose the size itself, or round the one that it was given.
    images = getattr(output, "images", None)
    if isinstance(images, list | np.ndarray) and hasattr(images[0], "__array_interface__"):
        height, width, *_ = np.shape(images[0])
    return Drawing(width, height, read(_STEPS, int), read("prompt", str))


def _parameters(example: "Example") -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(getattr(example.model, "forward", example.model)).parameters)
    except ValueError:  # It is built in.
        return {}


def _arguments(example: "Example") -> dict[str, Any]:
    parameters = _parameters(example).items()
    names = (name for name, x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD)
    return dict(zip(names, example.args, strict=False)) | example.kwargs
