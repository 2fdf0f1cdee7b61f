"""Tells one build of Vitrify from another, for the keys of the cache on disk."""

import hashlib
import sys
from pathlib import Path


def _identify() -> str:
    """Hashing the extension would take longer than loading a model from the cache does."""
    home = Path(__file__).parent
    files = sorted(path for kind in ("py", "so") for path in home.rglob(f"*.{kind}"))
    facts = [
        (str(path.relative_to(home)), (s := path.stat()).st_size, s.st_mtime_ns) for path in files
    ]
    return hashlib.sha256(repr((sys.version, facts)).encode()).hexdigest()


IDENTITY = _identify()
"""As the files were when they were imported."""
