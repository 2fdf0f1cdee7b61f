"""Compiles the example of docs/architecture.md, and prints each stage's text as JSON.

`stages.py` runs it in a process of its own, whose environment fixes the processor.
"""

import json
import re
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from scripts.docs.regions import ROOT
from scripts.docs.stages import PAGE
from vitrify import _core

A100 = _core.CudaTarget(multiprocessors=108, shared_bytes=163 << 10)


def main() -> None:
    dumps: dict[str, Any] = {"cpu": {}, "cuda": {}}
    example = re.findall(r"^```python\n(.*?)^```$", (ROOT / PAGE).read_text("utf-8"), re.M | re.S)[
        0
    ]
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict("os.environ", VITRIFY_DEBUG=folder),
        mock.patch.object(_core, "compile", wraps=_core.compile) as compiles,
    ):
        exec(example, {})
        for path in Path(folder).glob("*/*.txt"):
            dumps["cpu"][path.stem.partition("-")[2]] = path.read_text()
    # The same graph and options, with another observer and card.
    arguments: Any = *compiles.call_args.args[:7], dumps["cuda"].__setitem__, A100
    _core.compile(*arguments)
    dumps["torch"] = ".".join(torch.__version__.split(".")[:2])
    dumps["llvm"] = _core.llvm_version().partition(".")[0]
    print(json.dumps(dumps))


if __name__ == "__main__":
    main()
