"""Uses both targets with nothing but NumPy. test_wheel.py runs this under each Python.

Usage: python bare_use.py SAMPLES, which is a folder of tests/formats.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import vitrify
from vitrify import _core


def saved_programs_give_their_answers(samples):
    paths = sorted(samples.glob("*.vitrify"))
    assert paths
    for path in paths:
        program = vitrify.load(path)
        inputs = load_file(path.with_suffix(".inputs.safetensors"))
        expected = load_file(path.with_suffix(".outputs.safetensors"))
        outputs = program.seed(0).run(*(inputs[port.name] for port in program.inputs))
        for port, output in zip(program.outputs, outputs, strict=True):
            np.testing.assert_allclose(output, expected[port.name], rtol=1e-5, atol=1e-5)
    stored = json.loads((samples / "applications/t5.json").read_text())
    writer = vitrify.load(samples / "applications/t5.vitrify")
    assert writer.generate(stored["prompt"], max_tokens=8) == stored["text"]


def an_error_crosses_into_python():
    try:
        vitrify.load(__file__)
    except vitrify.BadFile:
        return
    raise AssertionError("a script was loaded as a program")


def a_graph_becomes_ptx():
    graph, vector, stages = _core.Graph(), (_core.DType.float32, [1000]), {}
    (result,) = graph.lower("aten.relu.default", [graph.add_input(vector, [1], False)], [vector])
    graph.add_output(result, [1])
    card = _core.CudaTarget(108, 100_000)
    _core.compile(graph, False, None, [], 0, False, False, stages.__setitem__, card)
    assert ".maxntid" in stages["assembly"]


def a_snapshot_sees_each_change():
    """One binary reads the objects of several releases of Python."""

    class Holder:
        pass

    def function(x=1):
        return x

    items, table, holder = [1, 2], {"a": 1}, Holder()
    holder.a = 1
    cases = [
        ("watch_items", items, lambda: items.__setitem__(1, 3)),
        ("watch_items", items, items.pop),
        ("watch_class", Holder, lambda: setattr(Holder, "a", 2)),
        ("watch_fields", function, lambda: setattr(function, "__defaults__", (2,))),
        ("watch_fields", function, lambda: setattr(function, "__kwdefaults__", {})),
        ("watch_items", table, lambda: table.update(a=2)),
        ("watch_items", table, table.clear),
        ("watch_items", vars(holder), lambda: setattr(holder, "a", 2)),
        ("watch_items", vars(holder), lambda: setattr(holder, "b", 2)),
        ("watch_items", vars(holder), lambda: delattr(holder, "a")),
        ("watch_dict_of", holder, lambda: setattr(holder, "__dict__", table)),
    ]
    for method, value, change in cases:
        snapshot = _core.Snapshot()
        assert getattr(snapshot, method)(value), method
        function()
        assert snapshot.first_change() == -1, method
        change()
        assert snapshot.first_change() != -1, method


if __name__ == "__main__":
    saved_programs_give_their_answers(Path(sys.argv[1]))
    an_error_crosses_into_python()
    a_graph_becomes_ptx()
    a_snapshot_sees_each_change()
    assert "torch" not in sys.modules
    print(os.confstr("CS_GNU_LIBC_VERSION"))
