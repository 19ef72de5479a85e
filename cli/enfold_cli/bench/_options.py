"""The options of `enfold bench`, and the `Config` that they describe."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any

from .._arguments import json_of
from .._errors import UsageError
from .._loading import TARGET_HELP
from ._protocol import Config, Workload

PRODUCTION = f"{__package__}._production:agent"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("agent", nargs="?", help=f"{TARGET_HELP} (default: a production stack of built-ins)")
    add("--loop", choices=["asyncio", "trio"], help="only this event loop (default: both)")
    add("--seconds", type=float, default=3, help="of measuring, for each loop (default: 3)")
    add("--processes", type=int, default=3, metavar="N", help="that share them (default: 3)")
    repeated: dict[str, Any] = {"action": "append", "metavar": "NAME"}
    add("--without", default=[], help="leave this middleware out (repeatable)", **repeated)
    add("--allow-network", action="store_true", help="let hooks open connections")

    add = parser.add_argument_group("the report").add_argument
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--save", type=Path, metavar="FILE", help="write the JSON there, as a baseline")
    add("--compare", type=Path, metavar="FILE", help="exit with 1 if a cost has risen since then")
    add(
        "--tolerance",
        type=float,
        default=25,
        metavar="PERCENT",
        help="the rise that is allowed, beyond the spread (default: 25)",
    )

    add = parser.add_argument_group("the scripted run").add_argument
    add("--prompt", default="What is the weather in Oslo today?", metavar="TEXT")
    add("--tool", help="a tool that the model calls (repeatable; default: the first)", **repeated)
    add("--no-tools", action="store_true", help="have the model answer at once")
    add("--result", default="Sunny, 18 degrees.", metavar="TEXT", help="what every tool returns")
    add("--reply", metavar="TEXT", help="the model's answer; JSON if there is an output type")
    add("--history", type=int, default=0, metavar="N", help="earlier messages (default: 0)")
    add("--stream", action="store_true", help="stream the run, word by word")
    add("--context", help="JSON, or module:name (default: made up from the context schema)")
    add("--state", type=json_of(dict), metavar="JSON", help="state keys to set at the start")
    add("--answer", type=json_of(Any), metavar="JSON", help="to each pause but an approval")


def config_from(args: argparse.Namespace) -> Config:
    if not (0 < args.seconds <= 3600 and 1 <= args.processes <= 100):
        raise UsageError("--seconds is above 0 and up to 3600, and --processes from 1 to 100.")
    if not (0 <= args.history <= 100_000 and 0 <= args.tolerance < math.inf):
        raise UsageError("--history is from 0 to 100000, and --tolerance starts at 0.")
    if args.tool and args.no_tools:
        raise UsageError("Pass --tool or --no-tools, not both.")
    if args.save and (args.save.is_dir() or not args.save.parent.is_dir()):
        raise UsageError(f"--save needs a file in a folder that exists, not {args.save}.")
    tools = [] if args.no_tools else args.tool
    return Config(
        target=PRODUCTION if args.agent is None else args.agent,
        loop="",
        seconds=args.seconds / args.processes,
        workload=Workload(args.prompt, args.reply, args.result, tools, args.history, args.stream),
        context=args.context,
        state=args.state,
        answer=args.answer,
        without=args.without,
        allow_network=args.allow_network,
    )
