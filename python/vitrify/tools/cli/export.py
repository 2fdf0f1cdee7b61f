"""Exports a model to one file, which runs without PyTorch.

A model that generates, a sentence-transformers model and a diffusers pipeline are exported whole,
with their tokenizers. MODEL may also be a .pt2 file. A function given as module:function may return
vitrify.Input in place of tensors.
"""

import argparse
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import vitrify
from vitrify.tools.cli import UsageError, flags

if TYPE_CHECKING:
    from vitrify.tools.cli.models import Example

_FOR_FALLBACKS = ("min_block_size", "require_full_compilation", "torch_executed_ops")
_NOT_FOR_EXPORT = (*_FOR_FALLBACKS, "offload_weights")


_PIPELINE_SETTINGS = {
    "height": flags.count,
    "width": flags.count,
    "num_inference_steps": flags.count,
    "guidance_scale": float,
}


class _Dynamic(NamedTuple):
    input: str
    axis: int
    low: int
    high: int


def _dynamic(text: str) -> _Dynamic:
    found = re.fullmatch(r"(.+):(\d+)=(\d+)\.\.(\d+)", text)
    if found is None or not 1 <= int(found[3]) < int(found[4]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a range such as input_ids:1=1..512")
    return _Dynamic(found[1], *map(int, found.groups()[1:]))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("-o", "--output", type=flags.new_file, required=True, metavar="FILE")
    parser.add_argument(
        "--dynamic",
        type=_dynamic,
        action="append",
        default=[],
        metavar="INPUT:AXIS=MIN..MAX",
        help="lets a size vary, and tunes for the example's; give it once for each axis",
    )
    parser.add_argument(
        "--forward", action="store_true", help="exports one forward pass, from tensors to tensors"
    )
    group = parser.add_argument_group("pipelines", "as for their call, and fixed in the file")
    for name, kind in _PIPELINE_SETTINGS.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N")
    group.add_argument(
        "--without",
        choices=("safety_checker", "watermark"),
        action="append",
        default=[],
        help="leaves out a part that a program cannot hold",
    )
    flags.add_options(parser, but=_NOT_FOR_EXPORT)


def run(arguments: argparse.Namespace) -> int:
    options = flags.read_options(arguments)
    is_exported = Path(arguments.model).suffix == ".pt2"
    source = Path(arguments.model.rpartition(":")[0] or arguments.model)
    for given in (Path(arguments.model), source):
        if given.exists() and arguments.output.exists() and arguments.output.samefile(given):
            raise UsageError(f"the output would replace {given}, which is the model; name another")
    try:
        program = (_from_file if is_exported else _from_name)(arguments, options)
        program.save(arguments.output)
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(str(error)) from error
    print(f"{arguments.output}: {arguments.output.stat().st_size:,} bytes")
    if program.generates:
        print("  generates text: vitrify-run generate, or program.generate")
        return 0
    for name in program.texts:
        print(f"  text {name}")
    for kind, ports in (("input", program.inputs), ("output", program.outputs)):
        for port in ports:
            print(f"  {kind} {port}")
    return 0


def _from_name(arguments: argparse.Namespace, options: dict[str, Any]) -> vitrify.Program:
    from vitrify.tools.cli import applications

    settings = {k: x for k in _PIPELINE_SETTINGS if (x := getattr(arguments, k)) is not None}
    load = None if arguments.forward else applications.loader(arguments.model)
    if (settings or arguments.without) and load is not applications.load_pipeline:
        raise UsageError(f"--{next(iter(settings), 'without').replace('_', '-')} is for a pipeline")
    if load is None:
        return _from_example(arguments, options)
    if arguments.dynamic or arguments.batch != 1 or "calibration" in options:
        raise UsageError(
            f"{arguments.model} is exported whole, and takes no --dynamic, --batch or "
            "--calibration. Leave that out, or add --forward for its forward pass alone."
        )
    model, beside = load(arguments.model)
    for name in arguments.without:
        setattr(model, name, None)
    return vitrify.export_application(model, beside, **settings, **options)


def _from_file(arguments: argparse.Namespace, options: dict[str, Any]) -> vitrify.Program:
    if arguments.dynamic or arguments.batch != 1:
        raise UsageError("a .pt2 file has its shapes already; leave out --dynamic and --batch")
    from vitrify.frontend.export import exported

    program = exported.load(arguments.model)
    if "calibration" in options and program.example_inputs is None:
        raise UsageError(f"{arguments.model} holds no example inputs on which to calibrate")
    return vitrify.export(program, **flags.calibrated(options, *program.example_inputs or ((), {})))


def _from_example(arguments: argparse.Namespace, options: dict[str, Any]) -> vitrify.Program:
    import torch

    from vitrify.frontend.export.interface import Interface
    from vitrify.tools.cli import models

    example = models.load(arguments.model, arguments.batch, all_inputs=True)
    if hasattr(example.model, "components"):
        raise UsageError(
            f"{arguments.model} is a pipeline, which has no one forward pass; give the folder of "
            "one of its models, or give its own name or folder without --forward"
        )
    if not models.names_function(arguments.model):
        example = _within_ranges(example, arguments.dynamic)
    forward = getattr(example.model, "forward", example.model)
    leaves = Interface.of(forward, example.args, example.kwargs).leaves
    tensors = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}
    if "calibration" in options and len(tensors) < len(leaves):
        raise UsageError("--calibration needs example tensors, and not vitrify.Input")
    shapes: Any = torch.export.ShapesCollection()
    for name, axis, low, high in arguments.dynamic:
        if name not in tensors:
            raise UsageError(f"--dynamic names {name!r}, but the tensors are {', '.join(tensors)}")
        alike = example.alike if name in example.alike else (name,)
        dim: Any = torch.export.Dim.DYNAMIC(min=low, max=high)
        if alike[1:]:
            dim = torch.export.Dim("batch" if axis == 0 else "length", min=low, max=high)
        for each in alike:
            shapes[tensors[each]][axis] = dim
    return vitrify.export(
        example.model,
        example.args,
        example.kwargs,
        dynamic_shapes=shapes if arguments.dynamic else None,
        **flags.calibrated(options, example.args, example.kwargs),
    )


def _within_ranges(example: "Example", ranges: list[_Dynamic]) -> "Example":
    """Cuts or repeats the tensors that were made up."""
    import torch

    from vitrify.runtime.structure import name_arguments

    forward = getattr(example.model, "forward", example.model)
    named, _ = name_arguments(forward, example.args, example.kwargs)
    for name, axis, low, high in ranges:
        for each in example.alike if name in example.alike else (name,):
            if isinstance(x := named.get(each), torch.Tensor) and axis < x.dim():
                places = torch.arange(min(max(x.shape[axis], low), high)) % x.shape[axis]
                named[each] = x.index_select(axis, places)
    args = tuple(named.values())[: len(example.args)]
    return replace(example, args=args, kwargs={name: named[name] for name in example.kwargs})
