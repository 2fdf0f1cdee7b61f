"""Says where a model's time goes, and what bounds it."""

import argparse

import vitrify
from vitrify.tools.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_outputs(parser)
    add = parser.add_argument
    add("--html", type=flags.new_file, metavar="FILE", help="writes a page with plots")
    add("--trace", type=flags.new_file, metavar="FILE", help="writes a Chrome trace, for Perfetto")
    add("--calls", type=flags.count, help="how many are timed; default: a second's worth")
    add("--threads", type=flags.count, help="default: PyTorch's")
    flags.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    options = flags.read_options(arguments)
    import torch

    from vitrify.tools.cli import models

    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    example = models.load(arguments.model, arguments.batch)
    options = flags.calibrated(options, example.args, example.kwargs)
    report = vitrify.profile(
        example.model, example.args, example.kwargs, calls=arguments.calls, **options
    )
    flags.show(report, arguments)
    if arguments.html:
        report.save_html(arguments.html)
    if arguments.trace:
        report.save_trace(arguments.trace)
    return 0
