"""What `make build` leaves for the native tests, and ways to call it."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[3]
BUILD = ROOT / "build"


def call(*command, status=0, environment=None, **options):
    """Returns what it printed, or else its complaint if it is meant to fail."""
    # Some runs of the tests empty PATH, to show that Vitrify needs no compiler. These tests do.
    search = {"PATH": os.environ.get("PATH") or os.defpath}
    done = subprocess.run(
        [str(word) for word in command],
        env=os.environ | search | (environment or {}),
        capture_output=True,
        check=False,
        **options,
    )
    printed, complaint = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == status, printed + complaint
    return complaint if status else printed


def vitrify_run(*arguments, **options):
    return call(BUILD / "vitrify-run", *arguments, **options)
