"""Compiles a pretrained ResNet-50 and labels a picture with it, beside eager PyTorch."""

import argparse
import logging
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image, ImageOps
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

MODEL = "resnet50.a1_in1k"
# By Rachel Michetti, CC0: see coffee.txt.
DEFAULT_PICTURE = Path(__file__).with_name("coffee.jpg")
LABELS_SHOWN = 5
TIMED_CALLS = 20
TOLERANCE = 1e-4
TF32_TOLERANCE = 1e-2
"""By default a GPU's convolutions round what they multiply to 11 bits, in eager too."""

console = Console(highlight=False, markup=False)


def load_model() -> nn.Module:
    """The pretrained model, or one with seeded weights if they cannot be fetched."""
    console.print(f"Loading timm/{MODEL} from the model hub")
    # The hub's client logs each retry; the outcome is reported below.
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    model: nn.Module
    try:
        model = timm.create_model(MODEL, pretrained=True)
    except Exception as error:  # The type depends on the hub client's HTTP library.
        console.print(
            f"The model hub could not be reached ({type(error).__name__}). Going on with seeded "
            "weights: the labels will mean nothing, but the comparison and the times hold.",
            style="yellow",
        )
        torch.manual_seed(0)
        # By default each block's last scale starts at zero, which would hide most of the model.
        model = timm.create_model(MODEL, zero_init_last=False)
    return model.eval()


def top_labels(logits: Tensor) -> list[str]:
    names = timm.data.ImageNetInfo()
    best = logits[0].softmax(0).topk(LABELS_SHOWN)
    return [
        f"{probability:6.1%}  {names.index_to_description(index).split(',')[0]}"
        for probability, index in zip(best.values.tolist(), best.indices.tolist(), strict=True)
    ]


def seconds(model: Callable[[Tensor], Tensor], x: Tensor) -> float:
    start = time.perf_counter()
    model(x).cpu()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", type=Path, default=DEFAULT_PICTURE)
    parser.add_argument("--device", type=torch.device, default="cpu", help="such as cuda:0")
    parser.add_argument("--untimed", action="store_true", help="only label the picture")
    arguments = parser.parse_args()
    path, device = arguments.picture, arguments.device
    try:
        picture = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    except OSError as error:
        parser.error(f"cannot read the picture: {error}")

    model = load_model()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    model, x = model.to(device), transform(picture)[None].to(device)
    place = (
        torch.cuda.get_device_name(device) if x.is_cuda else f"{torch.get_num_threads()} threads"
    )

    console.print(f"Compiling for {device} ({place})")
    with torch.no_grad():
        expected = model(x).cpu()
        start = time.perf_counter()
        options: dict[str, Any] = {"require_full_compilation": True}
        if arguments.untimed:
            options["gpu_kernels"] = "vitrify"
        compiled = torch.compile(model, backend="vitrify", options=options)
        actual = compiled(x).cpu()
        first_call = time.perf_counter() - start
        # The two take turns, so that a busy moment slows both.
        calls = 0 if arguments.untimed else TIMED_CALLS
        pairs = [(seconds(compiled, x), seconds(model, x)) for _ in range(calls)]
    relative_error = float((actual - expected).norm() / expected.norm())

    table = Table("Vitrify", "eager PyTorch", title=path.name)
    for row in zip(top_labels(actual), top_labels(expected), strict=True):
        table.add_row(*row)
    console.print(table)
    console.print(f"Relative error  {relative_error:.1e}")
    if pairs:
        ours, eager = (statistics.median(times) for times in zip(*pairs, strict=True))
        console.print(f"First call      {first_call:.1f} s, compilation included")
        console.print(f"Later calls     {ours * 1e3:.1f} ms, against {eager * 1e3:.1f} ms in eager")
        console.print(f"Speed-up        {eager / ours:.2f}x on {place}")
    tolerance = TF32_TOLERANCE if x.is_cuda else TOLERANCE
    if not relative_error <= tolerance:
        raise SystemExit(f"The answer differs from eager PyTorch's by more than {tolerance:.0e}.")


if __name__ == "__main__":
    main()
