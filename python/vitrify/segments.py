"""Compiles a segment into a function on tensors."""

import hashlib
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass

import sympy
import torch
from torch import Tensor, fx
from torch.fx import Node

from vitrify import _core, internals, layouts, weights
from vitrify.builder import TORCH_DTYPES, Builder
from vitrify.debug import Log
from vitrify.options import Options
from vitrify.partition import Segment
from vitrify.records import SegmentRecord


@dataclass(frozen=True)
class Program:
    compiled: _core.Compiled


@dataclass(frozen=True)
class CompiledSegment:
    run: Callable[..., list[Tensor]]
    """Takes the value of each of `sizes`, the segment's inputs, and `floats` as tensors."""
    sizes: list[sympy.Expr]
    floats: list[sympy.Expr]
    program: Program
    record: SegmentRecord


_programs: weakref.WeakValueDictionary[Hashable, Program] = weakref.WeakValueDictionary()
"""Identical graphs share a program, for as long as any of them lives."""


def compile_segment(
    segment: Segment,
    weight_nodes: Collection[Node],
    expansions: Mapping[Node, fx.Graph],
    options: Options,
    log: Log,
) -> CompiledSegment:
    builder = Builder(options, expansions)
    for node in segment.inputs:
        builder.add_input(node, node in weight_nodes)
    for node in segment.calls:
        builder.add_call(node)
    for node in segment.outputs:
        builder.add_output(node)
    graph = builder.graph

    digest = hashlib.sha256(str(graph).encode()).digest()
    settings = options.freeze, options.extra_weight_memory, options.disabled_passes
    key = digest, _core.host_isa(), *settings
    observer = log.observer()
    program = None if observer else _programs.get(key)
    reused = program is not None
    if program is None:
        compiled = _core.compile(graph, *settings, observer)
        program = _programs[key] = Program(compiled)

    runner = _core.Runner(
        graph,
        program.compiled,
        dtypes=TORCH_DTYPES,
        allocate=internals.allocate,
        conform=layouts.conform,
        count_threads=torch.get_num_threads,
        watch=weights.watch,
    )
    record = SegmentRecord(program.compiled.report, reused)
    return CompiledSegment(
        runner.run, builder.sizes.arguments, list(builder.floats), program, record
    )
