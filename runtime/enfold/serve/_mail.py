"""A thread's mail: following a turn, reading its outcome, and cancelling it or what waits."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal

import anyio
from fastapi import Header, Path, Query, Response
from msgspec import Struct

from .._journal.mail import mail_of
from .._values.typed_json import json_schema
from ..actors import Mail
from ._agent import AgentTarget, key_of
from ._errors import Refusal, no_turn
from ._events import EVENTS, OVER, write_turn
from ._responses import SSEResponse, json_response, while_connected
from ._routing import Caller, Routes
from ._target import MAX_THREAD_ID
from ._turns import find_message

THREAD_ID = ("thread_id", str, Path(max_length=MAX_THREAD_ID))
MAX_WAIT = 60
MAX_LISTED = 1000


class Receipt(Struct):
    """The message is stored. `id` names its turn."""

    id: str
    thread_id: str


class MailView(Struct):
    """`due` is when a timer goes off, in seconds since the epoch. A resume has no `messages`."""

    id: str
    status: Literal["waiting", "running", "ended", "parked"]
    due: float | None
    messages: list[dict[str, Any]]


class Mailbox(Struct):
    mail: list[MailView]
    timers: list[MailView]


class Cancel(Struct, forbid_unknown_fields=True):
    turn: str | None = None


class Cancelled(Struct):
    cancelled: bool


class MailRoutes:
    def __init__(self, target: AgentTarget) -> None:
        self._target, self._agent = target, target.agent

    def add_to(self, routes: Routes) -> None:
        one = "/threads/{thread_id}"
        get = partial(routes.add, "GET")
        places = [
            ("turn", str, Query(None)),
            ("after", str, Query(None)),
            ("last_event_id", str, Header(None)),
        ]
        get(
            f"{one}/events",
            self.follow_turn,
            streams=EVENTS,
            parameters=[THREAD_ID, *places],
            others={"204": None},
        )
        get(
            f"{one}/turns/{{turn}}",
            self.read_outcome,
            returns=self._target.output_schema,
            parameters=[
                THREAD_ID,
                ("turn", str, Path()),
                ("wait", float, Query(0, ge=0, le=MAX_WAIT)),
            ],
            others={"202": json_schema(Receipt)},
        )
        get(f"{one}/mail", self.list_mail, returns=json_schema(Mailbox), parameters=[THREAD_ID])
        routes.add(
            "POST",
            f"{one}/cancel",
            self.cancel,
            body=json_schema(Cancel),
            returns=json_schema(Cancelled),
            parameters=[THREAD_ID],
        )

    async def follow_turn(
        self,
        caller: Caller,
        thread_id: str,
        turn: str | None,
        after: str | None,
        last_event_id: str | None,
    ) -> Response:
        """Stream the events of the running turn, or of `turn`.

        They start at its start, or after the event with the id in `Last-Event-ID` or `after`. The
        status is 204 if there is nothing to follow.
        """
        key, after = key_of(caller, thread_id), last_event_id or after or None
        if after == OVER:
            return Response(status_code=204)
        actors = await self._target.actors(caller)
        try:
            looking = actors.attach(key, after=after, turn=turn or None)
        except ValueError:
            raise Refusal(422, "That is not the id of an event of this turn.") from None
        async with looking:
            if looking.turn is None:
                return Response(status_code=204)
        events = actors.attach(key, after=after, turn=looking.turn)
        produce = partial(write_turn, events, thread_id, self._target.offered)
        return SSEResponse(produce, self._target.followers.of(1))

    async def read_outcome(
        self, caller: Caller, thread_id: str, turn: str, wait: float
    ) -> Response:
        """Read the answer to a message, or its failure.

        The status is 202 if its turn has not ended within `wait` seconds.
        """
        row = await find_message(self._agent, key_of(caller, thread_id), turn)
        if row is None:
            raise no_turn()
        if wait or not row.is_open:
            actors = await self._target.actors(caller)
            patience = wait if row.is_open else None
            with self._target.followers.of(1), anyio.move_on_after(patience):
                result = await while_connected(caller.request.receive, actors.result, turn)
                return json_response(self._target.answer(thread_id, result))
        return json_response(Receipt(turn, thread_id), 202, {"retry-after": "1"})

    async def list_mail(self, caller: Caller, thread_id: str) -> Response:
        """List the messages that a thread has yet to finish, and its timers."""
        key, threads, name = key_of(caller, thread_id), self._agent.threads, self._agent.name
        mail = await threads.mail(key, agent=name, limit=MAX_LISTED)
        timers = await threads.timers(key, agent=name, limit=MAX_LISTED)
        views = ([self._view(one) for one in some if _is_callers(one)] for some in (mail, timers))
        return json_response(Mailbox(*views))

    def _view(self, mail: Mail) -> MailView:
        return MailView(mail.id, mail.status, mail.due, self._target.shown(mail.messages))

    async def cancel(self, caller: Caller, thread_id: str) -> Response:
        """Stop a thread's turn, and drop the messages that wait behind it.

        With `turn`, stop that one turn, waiting message or timer, and nothing else.
        """
        turn = (await self._target.policy.read(caller.request, Cancel)).turn
        key = key_of(caller, thread_id)
        if turn is not None:
            row = await find_message(self._agent, key, turn)
            if row is None or not _is_callers(mail_of(row)):
                return json_response(Cancelled(False))
        actors = await self._target.actors(caller)
        return json_response(Cancelled(await actors.cancel(key, turn=turn)))


def _is_callers(mail: Mail) -> bool:
    """A timer without messages ends a question that has expired, which no caller may prevent."""
    return bool(mail.messages) or mail.due is None
