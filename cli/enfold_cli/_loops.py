"""The `--loop` option."""

from __future__ import annotations

import argparse
from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

import anyio

from enfold import needs_extra

T = TypeVar("T")
Args = TypeVarTuple("Args")


def add_loop_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--loop",
        choices=["asyncio", "trio"],
        default="asyncio",
        help="the event loop to run on (default: asyncio)",
    )


def installed(loop: str) -> str:
    """The loop's name, or an error with the install command."""
    if loop == "trio":
        with needs_extra("trio"):
            import trio  # noqa: F401
    return loop


def run_on(loop: str, function: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
    """Run an async function to its end on the loop that `--loop` chose."""
    return anyio.run(function, *args, backend=installed(loop))
