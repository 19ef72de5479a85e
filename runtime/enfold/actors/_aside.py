"""Runs that are no turn: they give guards a `Run` in which to screen, seal or open something."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from .._journal.format import UNTOUCHED, Saved
from .._journal.journal import Journal
from .._launch.runner import PreparedRun, Runnable
from .._run.plan import Plan
from .._run.spec import RunSpec
from .._run.streamer import Streamer
from .._run.view import RunView
from .._values.history import open_calls
from ..events import ToolEnd, ToolStart
from ..messages import AssistantMessage, Message, ToolCall, ToolMessage

T = TypeVar("T")


class _Aside(PreparedRun):
    def __init__(self, agent: Runnable, spec: RunSpec, work: Callable[[RunView], Any]) -> None:
        super().__init__(agent.runner, spec, checks_context=spec.context is not None)
        self._do = work

    def _work(self, run: RunView) -> Any:
        return self._do(run)


async def aside(agent: Runnable, spec: RunSpec, work: Callable[[RunView], Awaitable[T]]) -> T:
    """Do `work` with the middleware of `spec` open. Nothing of it is stored."""
    done: T = await _Aside(agent, spec, work).run()
    return done


def show_thread(run: RunView, saved: Saved) -> None:
    """Give the run a thread to read. It holds no lease, so it never writes."""
    assert run.agent is not None and run.thread_id is not None
    journal = Journal(run.agent.store, run.thread_id, None)
    journal.saved = saved
    run.turn.load(journal)


def has_redactors(plan: Plan) -> bool:
    hooks = (hook for one in plan.everyone for hook in one.hooks["wrap_tool_call"])
    return any(hook.owner.redactor is not None for hook in hooks)


async def replay(run: RunView, streamer: Streamer, saved: Saved, since: str) -> None:
    """Stream what the journal has of the turn that began after the message `since`."""
    calls: dict[str, ToolCall] = {}
    for message in saved.messages:
        if isinstance(message, AssistantMessage):
            calls.update((call.id, call) for call in message.tool_calls)
    recorded = (saved.calls.get(n, UNTOUCHED).result for n in open_calls(saved.messages))
    for message in [*turn_after(saved.messages, since), *filter(None, recorded)]:
        if isinstance(message, AssistantMessage):
            calls.update((call.id, call) for call in message.tool_calls)
            await streamer.announce(run, message)
        elif isinstance(message, ToolMessage) and (call := calls.get(message.tool_call_id)):
            await streamer.send(ToolStart(call))
            await streamer.send(ToolEnd(call, message))


def turn_after(messages: Sequence[Message], since: str) -> Sequence[Message]:
    ids, roles = [one.id for one in messages], [one.role for one in messages]
    if since and since not in ids:  # It has been trimmed or summarized away.
        return messages[len(roles) - roles[::-1].index("user") :] if "user" in roles else messages
    start = ids.index(since) + 1 if since else 0
    rest = roles[start:]
    before_reply = rest[: rest.index("assistant")] if "assistant" in rest else rest
    # Results that come before the input close the calls of the turn before.
    return messages[start + (before_reply.index("user") if "user" in before_reply else 0) :]
