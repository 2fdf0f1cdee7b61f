"""The releases of PyTorch whose private parts `_torch` knows."""

import contextlib
from collections.abc import Iterator

OLDEST = (2, 11)
NEWEST = (2, 16)


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])


def is_known(version: str) -> bool:
    """What would break silently in a newer release, such as its own guards, is used only here."""
    return OLDEST <= _numbers(version) <= NEWEST


def is_newest(version: str) -> bool:
    """What leans on the details of Dynamo's tracing is used only here."""
    return _numbers(version) == NEWEST


@contextlib.contextmanager
def importing(version: str) -> Iterator[None]:
    """Refuses a release that is too old. A newer one is welcome until an import fails."""
    release = _numbers(version)
    oldest, newest = (".".join(map(str, end)) for end in (OLDEST, NEWEST))
    facts = f"Vitrify compiles with PyTorch {oldest} to {newest}, and this is PyTorch {version}"
    comfort = "Saved programs load and run with any release, or none."
    if release < OLDEST:
        raise ImportError(f"{facts}. Upgrade it: pip install 'torch>={oldest}'. {comfort}")
    try:
        yield
    except (ImportError, AttributeError) as error:
        if release <= NEWEST:
            raise
        raise ImportError(
            f"{facts}, which has changed what Vitrify relies on ({error}). Upgrade Vitrify, or go "
            f"back: pip install 'torch=={newest}.*'. {comfort}"
        ) from error
