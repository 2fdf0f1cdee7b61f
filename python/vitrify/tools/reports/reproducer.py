"""Writes an excerpt as a script that needs only PyTorch, Vitrify and a file of tensors."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from vitrify import _torch
from vitrify._core import Unsupported
from vitrify.lowering import decompositions, nodes
from vitrify.options import Options
from vitrify.tools.reports.excerpts import Excerpt

_SCRIPT = '''\
"""Fails while Vitrify's result differs from the one that eager PyTorch gave.
{remark}"""

import math
import operator
from math import inf, nan
from pathlib import Path

import torch
from torch import device

from vitrify.execution.comparison import leaves, worst_error

inputs, constants, random_state, expected = torch.load(Path(__file__).with_name({data!r}))


{functions}


options = {options}
compiled = torch.compile(computation, backend="vitrify", dynamic={dynamic}, options=options)
torch.set_rng_state(random_state)
with torch.no_grad():
    actual = [*compiled(*inputs), *(inputs[written] for written in {written})]
error = worst_error(list(leaves(actual)), list(leaves(expected)))
print(f"relative error {{error:.1e}}")
assert error <= {tolerance!r}, "the compiled result differs from eager's"
'''

_NOT_REPEATED = ("debug", "offload_weights", "calibration")


def write(path: Path, excerpt: Excerpt, options: Options, tolerance: float) -> None:
    """The tensors go beside the script, with `.pt` added to its whole name.

    So `model.py` does not take the place of a `model.pt` that holds the user's weights.
    """
    module, replaced = _with_decompositions(excerpt.capture.module)
    constants: list[Tensor] = []
    data = f"{path.name}.pt"
    calibration = ' | {"calibration": [inputs]}' if options.calibration else ""
    source = _SCRIPT.format(
        remark="".join(f"\n{name} is written out as it was decomposed.\n" for name in replaced),
        data=data,
        functions="\n\n\n".join(_functions(module, "computation", constants)),
        dynamic=any(nodes.symbols(nodes.traced(node)) for node in module.graph.nodes),
        options=f"{_changed(options)!r}{calibration}",
        written=excerpt.written,
        tolerance=tolerance,
    )
    static = excerpt.capture.static_inputs
    inputs = [_for_saving(value, i in static) for i, value in enumerate(excerpt.inputs)]
    expected = [_for_saving(value, False) for value in excerpt.run_eagerly()]
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save((inputs, constants, excerpt.random_state, expected), path.with_name(data))
    path.write_text(source, encoding="utf-8")


def _for_saving(value: Any, is_weight: bool) -> Any:
    """A parameter is a weight to the compiler. A view would save all of its base."""
    if not isinstance(value, Tensor):
        return value
    copy = value.detach().clone()
    return nn.Parameter(copy, requires_grad=False) if is_weight else copy


def _changed(options: Options) -> dict[str, object]:
    usual = Options()
    names = (field.name for field in dataclasses.fields(options))
    values = {name: getattr(options, name) for name in names if name not in _NOT_REPEATED}
    changed = {name: value for name, value in values.items() if value != getattr(usual, name)}
    changed |= {name: sorted(x) for name, x in changed.items() if isinstance(x, frozenset)}
    return changed | ({"quantization": dict(options.quantization)} if options.quantization else {})


def _with_decompositions(module: fx.GraphModule) -> tuple[fx.GraphModule, list[str]]:
    """The script cannot import what the user registered, and so holds what that computes."""
    graph = fx.Graph()
    copies: dict[fx.Node, Any] = {}
    replaced: dict[str, None] = {}
    for node in module.graph.nodes:
        source = nodes.first_operand(node) if nodes.is_item(node) else None
        if source is not None and isinstance(copies[source], list):
            copies[node] = copies[source][node.args[1]]
        elif (expansion := _expansion(node)) is not None:
            operands = map(copies.__getitem__, node.all_input_nodes)
            given = dict(zip(expansion.find_nodes(op="placeholder"), operands, strict=True))
            results: Any = graph.graph_copy(expansion, given)
            copies[node] = results[0] if nodes.is_tensor(node) else list(results)
            replaced[_torch.operation_name(node.target)] = None
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return fx.GraphModule(module, graph), list(replaced)


def _expansion(call: fx.Node) -> fx.Graph | None:
    operation: Any = call.target
    registered = _torch.is_operation(operation) and decompositions.registered(operation)
    try:
        return decompositions.expand(call, registered) if registered else None
    except Unsupported:
        return None


def _functions(module: fx.GraphModule, name: str, constants: list[Tensor]) -> Iterator[str]:
    """The source of a graph, after that of its branches and loop bodies. Adds to `constants`."""
    spellings = {}
    for node in module.graph.find_nodes(op="get_attr"):
        held = nodes.attribute(node)
        if isinstance(held, fx.GraphModule):
            spellings[node.target] = f"{name}_{node.name}"
            yield from _functions(held, spellings[node.target], constants)
        else:
            spellings[node.target] = f"constants[{len(constants)}]"
            constants.append(held)
    source = module.graph.python_code("self").src
    source = re.sub(
        r"def forward\(self(, )?", f"def {name}(", source[source.index("def forward") :]
    )
    source = re.sub(r"\bself\.([\w.]+)", lambda found: spellings[found[1]], source)
    yield re.sub(r";  (\w+ = )+None", "", source).rstrip()
