"""`enfold run`: one prompt to a user's agent. The answer goes to stdout, all else to stderr."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from enfold import Agent, RunResult
from enfold.threads import Thread

from ._arguments import json_of
from ._errors import CommandError, UsageError
from ._loading import TARGET_HELP, load_agent
from ._loops import add_loop_option, run_on
from ._printer import print_stream
from ._terminal import why_incomplete


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("agent", help=TARGET_HELP)
    parser.add_argument("prompt", help="what to ask; - reads it from stdin, as UTF-8")
    parser.add_argument("--thread", metavar="ID", help="continue this thread in the agent's store")
    parser.add_argument("--context", type=json_of(Any), metavar="JSON", help="the run's context")
    add_loop_option(parser)


def main(args: argparse.Namespace) -> int:
    prompt = read_prompt(args.prompt)
    agent = load_agent(args.agent)
    result = run_on(args.loop, print_run, agent, prompt, args.thread, args.context)
    check_complete(result)
    if result.status == "paused":
        remedy = "Give one in `enfold chat`, with the same --thread."
        if not agent.store.durable:
            remedy = "Its thread was in memory only, so start again in `enfold chat`."
        raise CommandError(f"The run is paused until it gets an answer. {remedy}")
    return 0


def check_complete(result: RunResult[Any]) -> None:
    if result.status == "incomplete":
        raise CommandError(why_incomplete(result.stop_reason))


def read_prompt(prompt: str) -> str:
    if prompt == "-":
        try:
            prompt = sys.stdin.buffer.read().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise UsageError("The prompt on stdin is not UTF-8. Save it as that.") from None
    if not prompt.strip():
        raise UsageError("The prompt is empty.")
    return prompt


async def find_thread(agent: Agent[Any], thread_id: str) -> Thread | None:
    """The thread that `--thread` names, if it exists. An id that no thread can have is refused."""
    try:
        return await agent.threads.get(thread_id)
    except ValueError as error:
        raise UsageError(f"--thread: {error}") from None


async def print_run(
    agent: Agent[Any], prompt: str, thread_id: str | None = None, context: Any = None
) -> RunResult[Any]:
    async with agent:
        if thread_id is not None:
            await find_thread(agent, thread_id)
        stream = agent.stream(prompt, thread_id=thread_id, context=context)
        await print_stream(stream, structured=agent.output_type is not None)
    return stream.result
