"""A model's speed does not depend on which release of its library wrote it.

Run as a program, this compiles one workload with whichever release it finds.
"""

import json
import os
import subprocess
import sys
from collections import Counter
from importlib import metadata
from pathlib import Path

import pytest
import torch
from proof import assert_compiles_whole_and_agrees

from benchmarks import workloads
from vitrify import _core

OLD_LIBRARIES = Path(__file__).parents[3] / "build/old-libraries"
LIBRARIES = {"bert": "transformers", "sd_unet": "diffusers"}


def loop_nest(kernel):
    """Leaves out the scalar body, where the old BERT adds a mask of zeros to its scores."""
    heading, *lines = kernel.splitlines()
    return "\n".join([heading.partition(",")[0], *(line for line in lines if "%" not in line)])


def describe(name):
    model, inputs = workloads.build(name)
    compiled = assert_compiles_whole_and_agrees(model, inputs)
    with torch.no_grad():
        steps = _core.time_steps(lambda: compiled(*inputs))
    return metadata.version(LIBRARIES[name]), [loop_nest(kernel) for kernel, *_ in steps]


def describe_in_process(name, report, *ahead):
    path = os.pathsep.join(map(str, [*ahead, *sys.path]))
    command = [sys.executable, __file__, name, report]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)
    return json.loads(report.read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", LIBRARIES)
def test_an_old_release_gets_the_same_loops_and_schedules(name, tmp_path):
    assert OLD_LIBRARIES.exists(), "run `make build/old-libraries/installed` first"
    old_version, old = describe_in_process(name, tmp_path / "old.json", OLD_LIBRARIES)
    new_version, new = describe_in_process(name, tmp_path / "new.json")
    assert old_version != new_version
    assert Counter(old) == Counter(new)


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(describe(sys.argv[1])))
