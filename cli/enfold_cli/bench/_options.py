"""The options of `enfold bench`, and the measurements that they describe."""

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
TOLERANCE = 25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("agent", nargs="?", help=f"{TARGET_HELP} (default: a production stack of built-ins)")
    add("--against", metavar="AGENT", help="measure that one too, and show both side by side")
    add("--loop", choices=["asyncio", "trio"], help="only this event loop (default: both)")
    add("--seconds", type=float, default=3, help="of measuring, for each loop (default: 3)")
    add("--processes", type=int, default=3, metavar="N", help="that share them (default: 3)")
    repeated: dict[str, Any] = {"action": "append", "metavar": "NAME"}
    add("--without", default=[], help="leave this middleware out (repeatable)", **repeated)
    add("--allow-network", action="store_true", help="let hooks open connections")

    add = parser.add_argument_group("the report").add_argument
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--chart", type=Path, metavar="FILE", help="draw it too, as .svg, .png or .pdf")
    add("--save", type=Path, metavar="FILE", help="write the JSON there, as a baseline")
    add("--compare", type=Path, metavar="FILE", help="exit with 1 if a cost has risen since then")
    add(
        "--tolerance",
        type=float,
        metavar="PERCENT",
        help=f"the rise that is allowed (default: {TOLERANCE}; with --against, any)",
    )

    add = parser.add_argument_group("the scripted run").add_argument
    add("--prompt", default="What is the weather in Oslo today?", metavar="TEXT")
    add("--tool", help="a tool that the model calls (repeatable; default: the first)", **repeated)
    add("--no-tools", action="store_true", help="have the model answer at once")
    add("--result", default="Sunny, 18 degrees.", metavar="TEXT", help="what every tool returns")
    add("--reply", metavar="TEXT", help="the model's answer; JSON if there is an output type")
    add(
        "--history",
        type=_lengths,
        default=[0],
        metavar="N",
        help="earlier messages (default: 0); to sweep, several: 0,100,1000",
    )
    add("--stream", action="store_true", help="stream the run, word by word")
    add("--context", help="JSON, or module:name (default: made up from the context schema)")
    add("--state", type=json_of(dict), metavar="JSON", help="state keys to set at the start")
    add("--answer", type=json_of(Any), metavar="JSON", help="to each pause but an approval")


def _lengths(text: str) -> list[int]:
    try:
        lengths = [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError("give a number, or several such as 0,100,1000") from None
    return sorted(set(lengths))


def configs_from(args: argparse.Namespace) -> list[Config]:
    """One for each stack, the one to compare with first, or one for each length of history."""
    _check(args)
    tools = [] if args.no_tools else args.tool
    targets = [] if args.against is None else [args.against]
    targets.append(PRODUCTION if args.agent is None else args.agent)
    return [
        Config(
            target=target,
            loop="",
            seconds=args.seconds / args.processes,
            workload=Workload(args.prompt, args.reply, args.result, tools, history, args.stream),
            context=args.context,
            state=args.state,
            answer=args.answer,
            without=args.without,
            allow_network=args.allow_network,
        )
        for target in targets
        for history in args.history
    ]


def _check(args: argparse.Namespace) -> None:
    if not (0 < args.seconds <= 3600 and 1 <= args.processes <= 100):
        raise UsageError("--seconds is above 0 and up to 3600, and --processes from 1 to 100.")
    if not (0 <= args.history[0] <= args.history[-1] <= 100_000 and len(args.history) <= 20):
        raise UsageError("--history takes up to 20 lengths, each from 0 to 100000.")
    if not 0 <= (args.tolerance or 0) < math.inf:
        raise UsageError("--tolerance starts at 0.")
    if args.tool and args.no_tools:
        raise UsageError("Pass --tool or --no-tools, not both.")
    modes = [args.against is not None, len(args.history) > 1, bool(args.save or args.compare)]
    if sum(modes) > 1:
        raise UsageError(
            "Pass only one of: --against; several lengths of --history; --save or --compare."
        )
    for option, path in (("--save", args.save), ("--chart", args.chart)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise UsageError(f"{option} needs a file in a folder that exists, not {path}.")
    if args.chart and args.chart.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise UsageError(f"--chart needs a name that ends in .svg, .png or .pdf, not {args.chart}.")
