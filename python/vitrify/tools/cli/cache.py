"""Shows or clears the cache of compiled graphs, kernels and timings.

Clearing is safe while other processes use the cache, and removes only the files that Vitrify wrote.
"""

import argparse

from vitrify import _core
from vitrify.tools.cli import UsageError
from vitrify.tools.reports.display import memory, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")


def run(arguments: argparse.Namespace) -> int:
    try:
        if arguments.action == "clear":
            _core.clear_cache()
        print(printable(describe()))
    except _core.Error as error:
        raise UsageError(error) from error
    if arguments.action == "clear" and _core.cache_usage()[0]:
        raise UsageError("some entries remain: the folder is read-only, or is being filled")
    return 0


def describe() -> str:
    if (location := _core.cache_folder()) is None:
        return "none: there is no home folder, and VITRIFY_CACHE_DIR is not set"
    folder, is_private = location
    if not is_private:
        reason = "it cannot be made, is a link, or is open to another user"
        return f"{folder} is not used: {reason}"
    entries, size = _core.cache_usage()
    capacity = _core.cache_capacity()
    limit = f"of at most {memory(capacity)}" if capacity else "unused, as VITRIFY_CACHE_MB is 0"
    return f"{folder}: {entries} entries, {memory(size)} {limit}"
