"""Has a frame pass its module to its graph, where Dynamo's code would look up each weight.

The weights are then those that a snapshot of the way to them has remembered.
"""

import collections
import contextlib
import dataclasses
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch._dynamo.codegen import PyCodegen
from torch._guards import ChainedSource, Source

from vitrify import _core
from vitrify._torch import dynamo, replaced
from vitrify._torch.guards.binding import FAILURES
from vitrify._torch.guards.program import Step, fetcher
from vitrify._torch.guards.translate import Reader, Untranslatable
from vitrify._torch.guards.watching import Classes, Watcher

FEWEST_WEIGHTS = 8
"""Dynamo's own code fetches fewer as soon."""
LONGEST_WAIT = 1024
"""Calls before the next snapshot of a module that keeps changing. One costs as much as ten."""


@dataclass(frozen=True)
class Paths:
    """From a module to its weights."""

    steps: Sequence[Step]
    """Value 0 is the module, and each step gives the next value."""
    weights: Sequence[int]
    """Among those values."""
    order: Sequence[int]
    """For each input of the graph, its place among the weights and then the other inputs."""

    def follow(self, module: nn.Module, watcher: Watcher | None = None) -> tuple[Any, ...] | None:
        """None if the watcher cannot watch some step."""
        values = [module]
        for step in self.steps:
            if watcher and not watcher.watch(step, values[step.parent]):
                return None
            values.append(fetcher(step.kind)(values[step.parent], step.argument))
        return tuple([values[number] for number in self.weights])


@dataclass(slots=True)
class _Known:
    """Of one module."""

    reference: "weakref.ref[nn.Module]"
    snapshot: _core.Snapshot | None = None
    classes: Classes | None = None
    """Keeps alive those that the snapshot reads."""
    wait: int = 1
    patience: int = 1


class WithWeights:
    """Takes a module and a graph's other inputs, and calls the graph."""

    def __init__(self, graph: Callable[..., Any], paths: Paths) -> None:
        self.graph, self.paths = graph, paths
        self._arrange = operator.itemgetter(*paths.order)
        self._known: dict[int, _Known] = {}

    def __call__(self, module: nn.Module, *others: Any) -> Any:
        known = self._known.get(id(module))
        snapshot = known.snapshot if known else None
        weights = (snapshot is not None and snapshot.recall()) or self._fetch(module)
        return self.graph(*self._arrange(weights + others))

    def _fetch(self, module: nn.Module) -> tuple[Any, ...]:
        key, table = id(module), self._known
        if (known := table.get(key)) is None:
            known = table[key] = _Known(weakref.ref(module, lambda _: table.pop(key, None)))
        known.snapshot, known.wait = None, known.wait - 1
        if known.wait < 0:
            known.wait = known.patience = min(2 * known.patience, LONGEST_WAIT)
            classes = Classes()
            if weights := self.paths.follow(module, Watcher(classes, classes.snapshot)):
                classes.snapshot.remember(weights)
                table[key] = dataclasses.replace(known, snapshot=classes.snapshot, classes=classes)
                return weights
        weights = self.paths.follow(module)
        assert weights is not None
        return weights


@contextlib.contextmanager
def passing_modules(frame_model: object) -> Iterator[None]:
    """Around a trace, under Dynamo's lock."""
    usual = PyCodegen.make_call_generated_code

    def make_call(codegen: Any, name: str) -> None:
        output = codegen.tx.output
        # Dynamo's own precompiling would save the code without what it calls.
        is_ours = output.compiler_fn is frame_model and output.package is None
        found = _find(output) if is_ours else None
        if found is None:
            return usual(codegen, name)
        paths, arguments = found
        graph = output.global_scope[name]._torchdynamo_orig_callable
        output.global_scope[name] = torch.compiler.disable(WithWeights(graph, paths))
        with replaced(type(output), "graphargs", arguments):
            return usual(codegen, name)

    with replaced(PyCodegen, "make_call_generated_code", make_call):
        yield


def _find(output: Any) -> tuple[Paths, list[Any]] | None:
    """For the module that has most of the weights. Also gives what the frame must still pass."""
    reader, inputs = Reader(output), output.graphargs
    by_module: dict[Source, dict[int, list[Step]]] = collections.defaultdict(dict)
    for position, node in enumerate(output.placeholders):
        source = inputs[position].source
        if dynamo.is_static(node) and source and not inputs[position].pass_arg_as_tensor:
            with contextlib.suppress(Untranslatable, *FAILURES):
                module = _outermost_module(source, reader)
                way = reader.steps_between(module, source)
                if all(step.kind in ("attribute", "entry", "item") for step in way):
                    by_module[module][position] = way
    if max(map(len, by_module.values()), default=0) < FEWEST_WEIGHTS:
        return None

    module, ways = max(by_module.items(), key=lambda item: len(item[1]))
    numbers, weights = dict[Step, int](), []
    for way in ways.values():
        number = 0
        for step in way:
            number = numbers.setdefault(step._replace(parent=number), len(numbers) + 1)
        weights.append(number)
    others = [position for position in range(len(inputs)) if position not in ways]
    places = {position: place for place, position in enumerate((*ways, *others))}
    paths = Paths(list(numbers), weights, [places[position] for position in range(len(inputs))])
    stand_in = dataclasses.replace(inputs[next(iter(ways))], source=module)
    return paths, [stand_in, *(inputs[position] for position in others)]


def _outermost_module(source: Source, reader: Reader) -> Source:
    chain: list[Source] = []
    while isinstance(source, ChainedSource):
        chain.append(source.base)
        source = chain[-1]
    for each in reversed(chain):
        if isinstance(reader.value(each), nn.Module):
            return each
    raise Untranslatable("no module leads to it")
