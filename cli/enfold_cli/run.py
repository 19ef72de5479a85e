"""`enfold run`: one prompt to a user's agent. The answer goes to stdout, all else to stderr."""

from __future__ import annotations

import argparse
import sys
from typing import Any

import msgspec

from enfold import Agent, Reply, RunResult, TextDelta

from ._errors import CommandError, UsageError
from ._loading import TARGET_HELP, load_agent
from ._loops import add_loop_option, run_on
from ._terminal import EventPrinter, as_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("agent", help=TARGET_HELP)
    parser.add_argument("prompt", help="what to ask; - reads it from stdin, as UTF-8")
    parser.add_argument("--thread", metavar="ID", help="continue this thread in the agent's store")
    parser.add_argument("--context", metavar="JSON", help="the run's context")
    add_loop_option(parser)


def main(args: argparse.Namespace) -> int:
    prompt = read_prompt(args.prompt)
    try:
        context = None if args.context is None else msgspec.json.decode(args.context)
    except ValueError as error:
        raise UsageError(f"--context is not JSON: {error}") from None
    if args.thread == "":
        raise UsageError("--thread needs an id.")
    agent = load_agent(args.agent)
    result = run_on(args.loop, print_run, agent, prompt, args.thread, context)
    if result.status == "paused":
        raise CommandError("The run is paused until it gets an answer. Give one in `enfold chat`.")
    return 0


def read_prompt(prompt: str) -> str:
    if prompt == "-":
        try:
            prompt = sys.stdin.buffer.read().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise UsageError("The prompt on stdin is not UTF-8. Save it as that.") from None
    if not prompt.strip():
        raise UsageError("The prompt is empty.")
    return prompt


async def print_run(
    agent: Agent[Any], prompt: str, thread_id: str | None = None, context: Any = None
) -> RunResult[Any]:
    """Show a run as it happens. A structured answer is printed once, as JSON."""
    printer = EventPrinter()
    structured = agent.output_type is not None
    try:
        async with agent, agent.stream(prompt, thread_id=thread_id, context=context) as events:
            async for event in events:
                if not (structured and isinstance(event, TextDelta | Reply)):
                    printer.show(event)
        if structured and events.result.status == "done":
            printer.write(as_text(events.result.output))
    finally:
        printer.end_line()
    return events.result
