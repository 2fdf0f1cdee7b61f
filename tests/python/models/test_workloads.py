"""Each of the benchmark's models runs wholly in generated code, and gives eager's answer."""

import pytest
from proof import assert_compiles_whole_and_agrees, cases

from benchmarks import workloads

FAST = {"mobilenet_v3", "sd_vae", "doctr_db", "doctr_crnn", "branchy"}
"""test_pretrained.py adds `resnet50`, `bert` and `vit`, with their real weights."""

GRAPHS = {"branchy": 2}
"""Its Python `if` on a tensor ends one graph and starts another."""


@pytest.mark.parametrize("name", cases(workloads.WORKLOADS, FAST))
def test_a_workload_compiles_whole_and_agrees(name):
    assert_compiles_whole_and_agrees(*workloads.build(name), graphs=GRAPHS.get(name, 1))
