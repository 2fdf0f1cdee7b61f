"""Runs each setting in a new process, so that none has another's memory, caches or crash."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vitrify.tools.cli import UsageError
from vitrify.tools.sweep.rows import Row, Setting


@dataclass(frozen=True)
class Request:
    model: str
    setting: Setting
    options: dict[str, Any]
    seconds: float
    """How long to go on timing calls."""
    reference: Path
    """The model's answer in float32, which an eager run writes and the others read."""


def run(request: Request, timeout: float) -> Row:
    """Raises only `UsageError`, for a model that cannot be found: no setting would help."""
    with tempfile.TemporaryDirectory(dir=request.reference.parent) as name:
        question, answer, log = (Path(name, file) for file in ("question", "answer", "log"))
        question.write_bytes(pickle.dumps(request))
        # With an empty cache, every first call is a cold one.
        variables = {"VITRIFY_CACHE_DIR": name, "PYTHONPATH": os.pathsep.join(sys.path)}
        try:
            with log.open("wb") as output:
                status = subprocess.run(
                    [sys.executable, "-m", "vitrify.tools.sweep.trial", question, answer],
                    env=os.environ | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    timeout=timeout,
                ).returncode
        except subprocess.TimeoutExpired:
            return Row(request.setting, note=f"no result in {timeout:g} s")
        if not answer.exists():
            return Row(request.setting, note=_last_words(status, log))
        outcome: Row | UsageError = pickle.loads(answer.read_bytes())
    if isinstance(outcome, UsageError):
        raise outcome
    return outcome


def _last_words(status: int, log: Path) -> str:
    if status == -signal.SIGKILL:
        return "the process was killed, perhaps for lack of memory"
    cause = f"died: {signal.strsignal(-status)}" if status < 0 else f"ended with status {status}"
    lines = log.read_text(errors="replace").strip().splitlines()
    return f"the process {cause}" + (f", after: {lines[-1]}" if lines else "")
