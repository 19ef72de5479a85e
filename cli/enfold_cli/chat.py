"""`enfold chat`: a conversation on one thread, with its pauses answered in the terminal.

The event loop has a thread of its own. So the main one can wait for a line and take Ctrl-C,
while the agent's connections and background tasks stay alive.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import anyio
from anyio.from_thread import BlockingPortal, start_blocking_portal

from enfold import (
    Agent,
    EnfoldError,
    EventStream,
    Interrupt,
    Paused,
    ResumeError,
    ThreadPausedError,
)
from enfold.stores import open_store

from ._arguments import json_of
from ._errors import CommandError
from ._loading import TARGET_HELP, load_agent
from ._loops import add_loop_option, installed
from ._printer import print_stream
from ._questions import answer_to, read_line
from ._terminal import describe_message, one_line, tell, why_incomplete
from .run import find_thread

HELP = """\
/resume        answer what the thread is waiting on, or finish a turn that was cut off
/discard TEXT  drop what the thread is waiting on, and send TEXT instead
/history       show the whole thread
/quit          leave, as Ctrl-D does; Ctrl-C only stops a turn
A line that ends with \\ goes on in the next."""
RECAP = 4  # messages shown when a thread is reopened


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "agent",
        nargs="?",
        default=f"{__package__}.demo:agent",
        help=f"{TARGET_HELP} (default: that of `enfold demo`)",
    )
    parser.add_argument(
        "--thread", metavar="ID", help="the thread to continue (default: a new one)"
    )
    parser.add_argument(
        "--store", help="a SQLite file or a postgresql:// DSN (default: the agent's own store)"
    )
    parser.add_argument(
        "--context", type=json_of(Any), metavar="JSON", help="the context of every turn"
    )
    add_loop_option(parser)


def main(args: argparse.Namespace) -> int:
    loop = installed(args.loop)
    agent = load_agent(args.agent)
    if args.store is not None:
        agent = agent.replace(store=open_store(args.store))
    thread_id = f"chat-{os.urandom(4).hex()}" if args.thread is None else args.thread
    with start_blocking_portal(loop) as portal, portal.wrap_async_context_manager(agent):
        Chat(portal, agent, thread_id, args.context).converse()
    return 0


class Chat:
    def __init__(
        self, portal: BlockingPortal, agent: Agent[Any], thread_id: str, context: Any
    ) -> None:
        self.portal, self.agent, self.thread_id, self.context = portal, agent, thread_id, context

    def converse(self) -> None:
        line = self.greet()
        while line != "/quit":
            try:
                self.obey(line)
                line = ""
                line = _read_message()
            except EOFError:
                if sys.stdin.isatty():
                    tell("")
                return
            except (KeyboardInterrupt, Exception) as error:
                # A script must stop here: its next lines were written for another outcome.
                if not sys.stdin.isatty() or isinstance(error, BrokenPipeError):
                    raise
                tell(_explain(error, was_working=bool(line)))
                line = ""

    def greet(self) -> str:
        """Say where the thread stands, and return the command to start with."""
        thread = self.portal.call(find_thread, self.agent, self.thread_id)
        kept = "Come back to it with --thread."
        if not self.agent.store.durable:
            kept = "It is in memory only; --store FILE keeps it."
        tell(f"Thread {self.thread_id}. {kept} /help lists the commands.")
        if thread is None:
            return ""
        for message in thread.messages[-RECAP:]:
            tell("\n".join(describe_message(message)))
        if thread.status == "unfinished" and not thread.interrupts:
            tell("The last turn has not finished. /resume goes on with it.")
        return "/resume" if thread.interrupts else ""

    def obey(self, line: str) -> None:
        command, _, text = line.partition(" ")
        if line == "/resume":
            self.resume()
        elif line == "/history":
            for message in self.portal.call(self.agent.history, self.thread_id):
                print("\n".join(describe_message(message)), flush=True)
        elif command == "/discard" and text:
            self.send(text, discard_pause=True)
        elif re.fullmatch(r"/\w*", line):
            tell(HELP)
        elif line:
            self.send(line)

    def send(self, text: str, *, discard_pause: bool = False) -> None:
        stream = self.agent.stream(
            text, thread_id=self.thread_id, context=self.context, discard_pause=discard_pause
        )
        try:
            self.answer(self.show_run(stream))
        except ThreadPausedError:
            raise CommandError(
                "The thread is waiting for an answer. Use /resume or /discard."
            ) from None

    def resume(self) -> None:
        thread = self.portal.call(self.agent.threads.get, self.thread_id)
        if thread is None or thread.status == "done":
            tell("There is nothing to resume.")
        elif thread.status == "paused":
            self.answer(thread.interrupts)
        else:
            self.answer(
                self.show_run(self.agent.stream_resume(self.thread_id, context=self.context))
            )

    def answer(self, waiting: Sequence[Interrupt]) -> None:
        """Send each answer as it is given, so that leaving halfway loses none."""
        while waiting:
            tell("" if len(waiting) == 1 else f"\n{len(waiting)} questions are waiting. The first:")
            answers = {waiting[0].id: answer_to(waiting[0])}
            stream = self.agent.stream_resume(self.thread_id, answers, context=self.context)
            try:
                waiting = self.show_run(stream)
            except ResumeError as error:
                if not sys.stdin.isatty():
                    raise
                # The error is not about this question, so asking it again would not help.
                if waiting[0].id not in str(error):
                    raise
                tell(one_line(str(error)))
                thread = self.portal.call(self.agent.threads.get, self.thread_id)
                waiting = thread.interrupts if thread else []

    def show_run(self, stream: EventStream[Any]) -> Sequence[Interrupt]:
        """Show a run, and return what it paused on. Ctrl-C cancels it and waits for its end."""
        scope = self.portal.call(anyio.CancelScope)
        running = self.portal.start_task_soon(self._show, stream, scope)
        try:
            running.result()
        except KeyboardInterrupt:
            self.portal.call(scope.cancel)
            running.result()
            raise
        if stream.result.status == "incomplete":
            tell(why_incomplete(stream.result.stop_reason))
        return stream.result.interrupts

    async def _show(self, stream: EventStream[Any], scope: anyio.CancelScope) -> None:
        structured = self.agent.output_type is not None
        with scope:
            await print_stream(stream, structured=structured, hide=(Paused,))


def _read_message() -> str:
    try:
        lines = [read_line("> ")]
        while lines[-1].endswith("\\"):
            lines[-1:] = lines[-1][:-1], read_line("  ")
    except UnicodeDecodeError:
        raise CommandError(f"The input is not {sys.stdin.encoding}. Send it as that.") from None
    return "\n".join(lines).strip()


def _explain(error: BaseException, *, was_working: bool) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "\nStopped. /resume goes on from here." if was_working else "\nCtrl-D leaves."
    if isinstance(error, CommandError):
        return str(error)
    if isinstance(error, ResumeError):
        advice = "Start the chat with the agent and the --context that the run had, or /discard."
        return f"{one_line(str(error))}\n{advice}"
    if isinstance(error, EnfoldError):
        return f"{one_line(str(error))}\nOnce that is put right, /resume goes on."
    return f"{''.join(traceback.format_exception(error))}The turn failed. /resume goes on."
