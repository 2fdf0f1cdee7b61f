"""Says when the cache of kernels is there but cannot be trusted, which makes every start slow."""

import contextlib
import os
import warnings

from vitrify import _core

_told: set[str] = set()


def warn_if_unusable() -> None:
    """Once for each folder."""
    with contextlib.suppress(_core.Error):  # Compiling reports a bad setting.
        location = _core.cache_folder() if _core.cache_capacity() else None
        if location is None or location[1] or not os.path.lexists(location[0]):
            return
        if (folder := location[0]) not in _told:
            _told.add(folder)
            warnings.warn(
                f"Vitrify does not use its cache, {folder}, because that is a link, or another "
                "user owns it or can write to it. Set VITRIFY_CACHE_DIR to a folder of your own.",
                RuntimeWarning,
                stacklevel=3,
            )
