"""Prints the processor, threads, versions and cache, for a bug report."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    from vitrify import _core

    print(f"instruction set: {_core.host_isa()}")
    return 0
