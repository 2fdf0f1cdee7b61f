"""Says what is compiled in a model, what is not, and why."""

import argparse

import vitrify
from vitrify.tools.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_outputs(parser)
    parser.add_argument(
        "--kernels",
        type=flags.new_folder,
        metavar="FOLDER",
        help="writes each kernel's IR, LLVM IR and assembly, numbered as in the JSON",
    )
    flags.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    options = flags.read_options(arguments)
    from vitrify.tools.cli import models

    example = models.load(arguments.model, arguments.batch)
    options = flags.calibrated(options, example.args, example.kwargs)
    report = vitrify.explain(example.model, example.args, example.kwargs, **options)
    flags.show(report, arguments)
    if folder := arguments.kernels:
        folder.mkdir(parents=True, exist_ok=True)
        for number, kernel in enumerate(report.kernels):
            texts = {"txt": kernel.ir(), "ll": kernel.llvm_ir(), "s": kernel.assembly()}
            for suffix, text in texts.items():
                (folder / f"{number:04}.{suffix}").write_text(text)
    return 0
