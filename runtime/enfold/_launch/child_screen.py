"""Keeping out of a child's stored entries what the guards of its parent would remove.

All that a child says or reads may end up in its answer, which is a tool's result to the parent. So
the parent's guards of tool results get it as such a result, but for the results of the child's own
tools, if they have screened those in the child.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from msgspec import structs

from .._api.driver import compose
from .._api.middleware import Hook
from .._api.requests import ToolRequest
from .._api.run import CURRENT
from .._journal.format import ChildEntry, Entry, Kept, Piece, Recorded, Saved, encode
from .._run.child_events import ON_RESULTS, guards_of
from .._run.plan import Plan
from .._run.tool_view import ToolRun
from ..messages import AssistantMessage, Message, ToolMessage

P = TypeVar("P", bound=Piece)

_THE_TASK = "[The task is in the parent's call.]"
_BLOCKED = "[A guard blocked this text, so it is left out.]"


def screen_for(parent: ToolRun, child: Plan, task: str) -> ChildScreen | None:
    hooks = [hook for kind in ON_RESULTS for hook in parent.hooks[kind] if hook.owner.guard]
    on_results = guards_of(child, *ON_RESULTS)
    strangers = [hook for hook in hooks if id(hook.owner) not in on_results]
    return ChildScreen(parent, task, strangers, hooks) if hooks else None


def with_task(stored: Saved, task: str) -> Saved:
    """A copy of a stored child, to go on with."""

    def restored(messages: Sequence[Message]) -> list[Message]:
        return [m.replace(content=task) if m.content == _THE_TASK else m for m in messages]

    saved = Saved()
    saved.apply(stored.base(), 0)
    saved.messages = restored(saved.messages)
    saved.at = structs.replace(saved.at, input=tuple(restored(saved.at.input)))
    return saved


class ChildScreen:
    """`guards` are the hooks of all the guards, and `strangers` of those that the child lacks.

    Texts are stored as the guards leave them. Arguments and state are stored whole or not at all,
    because a tool must never run on values that nobody gave it.
    """

    def __init__(
        self, parent: ToolRun, task: str, strangers: list[Hook], guards: list[Hook]
    ) -> None:
        self._parent, self._task = parent, task
        self._strangers, self._guards = strangers, guards

    async def storable(self, entry: Entry, *, pausing: bool) -> Entry | None:
        # A pause must store its calls. Under a guard that the child has too, their arguments are
        # the model's own words, which that guard lets the parent store as well.
        of_arguments = self._strangers if pausing else self._guards
        pieces = [*(entry.history or ()), *entry.add]
        calls = [c for one in pieces if isinstance(one, AssistantMessage) for c in one.tool_calls]
        if not (
            await self._passes([call.broken_args or call.args for call in calls], of_arguments)
            and await self._passes(_data_of(entry), self._strangers)
        ):
            return None
        stored = structs.replace(entry, add=await self._all(entry.add), calls={}, children=[])
        if entry.history is not None:
            stored.history = await self._all(entry.history)
        if entry.at is not None and entry.at.input:
            stored.at = structs.replace(entry.at, input=tuple(await self._all(entry.at.input)))
        for position, record in entry.calls.items():
            result = record.result and await self._screened(record.result)
            stored.calls[position] = structs.replace(record, result=result)
        # The guards that the child has too have screened its own children already.
        below = ChildScreen(self._parent, self._task, self._strangers, self._strangers)
        for child in entry.children:
            if (inner := await below.storable(child.entry, pausing=pausing)) is None:
                return None
            stored.children.append(ChildEntry(child.call, child.key, inner))
        return stored

    async def _all(self, pieces: Sequence[P]) -> list[P]:
        return [await self._screened(piece) for piece in pieces]

    async def _screened(self, piece: P) -> P:
        if isinstance(piece, Kept | Recorded):
            return piece
        message: Any = piece
        hooks = self._strangers if message.role == "tool" else self._guards
        if message.role == "user" and message.content == self._task and self._task != _THE_TASK:
            message = message.replace(content=_THE_TASK)
        elif (content := await self._left_of(message.content, hooks)) != message.content:
            message = message.replace(content=content)
        if message.role == "assistant" and not await self._passes([message.reasoning], hooks):
            message = message.replace(reasoning="")
        if not await self._passes([message.metadata], hooks):
            message = message.replace(metadata={})
        screened: P = message
        return screened

    async def _passes(self, data: list[Any], hooks: list[Hook]) -> bool:
        if not hooks or not any(data):
            return True
        text = encode([one for one in data if one]).decode()
        return bool(await self._left_of(text, hooks) == text)

    async def _left_of(self, content: Any, hooks: list[Hook]) -> Any:
        if not hooks or not content:
            return content
        run, call = self._parent.stand_in(), self._parent.call

        async def answer(request: ToolRequest) -> ToolMessage:
            return ToolMessage(content, call.id, name=call.name)

        token = CURRENT.set(run)
        try:
            request = ToolRequest(run, call, run.turn.calls.find_tool(call.name))
            return (await compose(hooks, answer)(request)).content
        except Exception:  # The guard has its say on the run when it sees the child's answer.
            return _BLOCKED
        finally:
            CURRENT.reset(token)


def _data_of(entry: Entry) -> list[Any]:
    """All that hooks, tools and people have put into an entry, apart from its messages."""
    questions = [*(entry.at.waiting if entry.at else ())]
    questions += [one for record in entry.calls.values() for one in record.waiting]
    questions += [answer.question for answer in entry.settled]
    return [
        *(entry.set, entry.extend, entry.merge, *entry.answers.values()),
        *(record.updates for record in entry.calls.values()),
        *(part for one in questions for part in (one.payload, one.error)),
    ]
