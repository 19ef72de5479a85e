"""Choosing a subcommand, and turning its failures into exit codes.

A subcommand is a module of this package with `add_arguments(parser)` and `main(args) -> int`.
It is imported only when chosen, so that no command pays for another's dependencies.
"""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from enfold import EnfoldError, __version__

from ._errors import UsageError
from ._terminal import one_line

COMMANDS = {
    "demo": "watch an agent call tools through middleware; needs no key",
    "run": "send one prompt to an agent of yours",
    "chat": "talk to an agent in the terminal",
    "threads": "look into and manage stored threads",
    "batch": "run an agent over a table's rows or a folder's files",
    "serve": "serve an agent over HTTP",
    "bench": "measure what each hook of an agent costs",
}

FAILED, MISUSED, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model writes in any script
    try:
        code = _dispatch(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except BaseException as error:
        failure = _report(error)
        if failure is None:
            raise
        return failure
    return code


def _dispatch(argv: Sequence[str]) -> int:
    parser = _Parser(prog="enfold", description="Run agents from the command line.")
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(dest="_command", metavar="COMMAND")
    command = None
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        if argv and argv[0] == name:
            command = importlib.import_module(f"{__package__}.{name}")
            command.add_arguments(subparser)
    args = parser.parse_args(argv)
    if args.version:
        print(f"enfold {__version__}")
        return 0
    if command is None:
        parser.print_help(sys.stderr)
        return MISUSED
    return int(command.main(args))


def _report(error: BaseException) -> int | None:
    """The exit code for an expected failure; None for a bug, which keeps its traceback."""
    if isinstance(error, BaseExceptionGroup):
        codes = [_report(member) for member in error.exceptions]
        return None if None in codes else max(code or 0 for code in codes)
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    if isinstance(error, BrokenPipeError):
        # Python flushes stdout once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    if isinstance(error, EnfoldError):
        print(f"enfold: {one_line(str(error) or type(error).__name__)}", file=sys.stderr)
        return MISUSED if isinstance(error, UsageError) else FAILED
    return None
