"""Reads the texts and pictures of a data set."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from vitrify.tools.cli import UsageError

if TYPE_CHECKING:
    from PIL.Image import Image

_TEXT_SUFFIXES = (".txt", ".md", ".rst", ".raw", ".tokens")


def _files(path: Path, suffixes: Collection[str], kind: str) -> list[Path]:
    """The file itself, or those of a kind anywhere in a folder, but for hidden ones."""
    if not path.exists():
        raise UsageError(f"there is no file or folder {path}")
    if not path.is_dir():
        return [path]
    found = sorted(
        file
        for file in path.rglob("*")
        if file.suffix.lower() in suffixes
        and file.is_file()
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    )
    if not found:
        raise UsageError(f"this model needs {kind}, and {path} holds none")
    return found


def text_of(path: Path) -> str:
    texts = []
    for file in _files(path, _TEXT_SUFFIXES, f"text files ({', '.join(_TEXT_SUFFIXES)})"):
        try:
            texts.append(file.read_text(encoding="utf-8-sig").strip())
        except (OSError, UnicodeDecodeError) as error:
            raise UsageError(f"{file} cannot be read as text in UTF-8: {error}") from error
        if "\0" in texts[-1]:
            raise UsageError(f"{file} is not text in UTF-8: it holds a zero byte")
    return "\n\n".join(texts)


def picture_files(path: Path) -> list[Path]:
    from PIL import Image

    kinds = Image.registered_extensions().items()
    suffixes = {suffix for suffix, kind in kinds if kind in Image.OPEN and kind in Image.MIME}
    return _files(path, suffixes, "pictures")


def picture(file: Path) -> "Image":
    """Upright, in 8-bit colour."""
    from PIL import Image, ImageOps

    try:
        with Image.open(file) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, Image.DecompressionBombError) as error:
        raise UsageError(f"{file} cannot be read as a picture: {error}") from error
    if image.mode.startswith("I;16"):  # Pillow would clip it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")
