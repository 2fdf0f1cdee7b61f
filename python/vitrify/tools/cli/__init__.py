"""The `vitrify` command.

Each subcommand is a module of this package. Its docstring is its help, `add_arguments(parser)`
declares its flags, and `run(arguments)` gives the exit status. None imports PyTorch until it runs.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

from vitrify.errors import CompilationError, OptionError

COMMANDS = ("bench", "accuracy", "explain", "profile", "export", "cache", "doctor")


class UsageError(Exception):
    """What the user asked for cannot be done. The message is printed without a traceback."""


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="vitrify", description="An inference compiler for PyTorch."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    parsed = parser.parse_args(arguments)
    try:
        status: int = parsed.run(parsed)
    except (UsageError, OptionError, CompilationError) as error:
        print(f"vitrify: {error}", file=sys.stderr)
        return 1 if isinstance(error, CompilationError) else 2
    return status
