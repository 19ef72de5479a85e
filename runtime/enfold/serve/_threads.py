"""A caller's threads: reading, labelling, messaging, resuming and deleting them."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

from fastapi import Response
from msgspec import UNSET, Struct, UnsetType

from .._values.history import stop_reason
from .._values.typed_json import json_schema
from ..events import Interrupt
from ..messages import NO_USAGE, StopReason
from ..threads import Answer, Thread
from ._agent import AgentTarget, RunRequest, key_of
from ._errors import Refusal, no_thread
from ._events import EVENTS, write_turn
from ._listing import ShownStatus
from ._mail import THREAD_ID, Receipt
from ._outgoing import Tokens, tokens
from ._responses import SSEResponse, json_response
from ._routing import Caller, Routes, Schema, idempotency_key, with_fields
from ._target import Configurable
from ._turns import Turn, thread_and_turn


class NewMessage(Struct):
    """With `wait` false, the answer is a receipt, as soon as the message is stored."""

    input: Any
    stream: bool = False
    wait: bool = True
    state: dict[str, Any] | None = None
    context: Any = None


class Answers(Struct):
    """Answers go by interrupt id. With none, a run that was cancelled or failed goes on."""

    answers: dict[str, Any] | None = None
    stream: bool = False
    wait: bool = True
    context: Any = None


class ThreadView(Struct):
    """`interrupts` are the open questions, `answers` the settled ones, and `usage` the last run's.

    If that run gave no whole answer, `status` is "incomplete" and `stop_reason` says why. `turn` is
    the one that is running or about to, if any.
    """

    id: str
    status: ShownStatus
    messages: list[dict[str, Any]]
    interrupts: list[Interrupt]
    turns: int
    usage: Tokens
    updated_at: float
    turn: Turn | None
    metadata: dict[str, Any]
    answers: list[Answer]
    stop_reason: StopReason | UnsetType = UNSET


class Labels(Struct, forbid_unknown_fields=True):
    """In a request, it has the keys to set, and null for those to remove."""

    metadata: dict[str, Any]


class Deleted(Struct):
    deleted: bool


class ThreadRoutes:
    def __init__(self, target: AgentTarget) -> None:
        self._target, self._policy, self._threads = target, target.policy, target.agent.threads

    def add_to(self, routes: Routes) -> None:
        target = self._target
        one = "/threads/{thread_id}"
        add = partial(routes.add, parameters=[THREAD_ID])
        run = partial(
            add,
            "POST",
            returns=target.output_schema,
            streams=f"The answer; with `stream`, {EVENTS}",
            others={"202": json_schema(Receipt)},
        )
        new = with_fields(NewMessage, input=target.input_schema)
        add("GET", one, self.read_thread, returns=json_schema(ThreadView))
        run(f"{one}/messages", self.send_message, body=self._as_allowed(new))
        run(f"{one}/resume", self.resume, body=self._as_allowed(json_schema(Answers)))
        add("PATCH", one, self.label_thread, body=json_schema(Labels), returns=json_schema(Labels))
        add("DELETE", one, self.delete_thread, returns=json_schema(Deleted))

    def _as_allowed(self, schema: Schema) -> Schema:
        for name in {"state", "context"} - self._policy.allow:
            schema["properties"].pop(name, None)
        return schema

    async def read_thread(self, caller: Caller, thread_id: str) -> Response:
        """Read a thread's history, what it is waiting on, and which turn is running."""
        key = key_of(caller, thread_id)
        thread, turn = await thread_and_turn(self._target.agent, key)
        if thread is None:
            if turn is None:
                raise no_thread()
            thread = Thread(key, "unfinished", [], {}, [], 0, NO_USAGE, time.time())
        view = ThreadView(
            thread_id,
            thread.status,
            self._target.shown(thread.messages),
            self._target.offered(thread.interrupts),
            thread.turns,
            tokens(thread.usage),
            thread.updated_at,
            turn,
            thread.metadata,
            thread.answers,
        )
        if thread.status == "done" and (reason := stop_reason(thread.messages)):
            view.status, view.stop_reason = "incomplete", reason
        return json_response(view)

    async def label_thread(self, caller: Caller, thread_id: str) -> Response:
        """Change a thread's metadata, such as its `title`."""
        key, body = key_of(caller, thread_id), await self._policy.read(caller.request, Labels)
        try:
            return json_response(Labels(await self._threads.update(key, metadata=body.metadata)))
        except ValueError as error:
            raise Refusal(422, str(error)[:1000]) from None

    async def send_message(self, caller: Caller, thread_id: str) -> Response:
        """Send a message to a thread, which is made if it is new."""
        body = await self._policy.read(caller.request, NewMessage)
        config = Configurable(thread_id, body.state, body.context)
        request = await self._target.prepare(caller, body.input, config, idempotency_key(caller))
        return await self._run(thread_id, request, body)

    async def resume(self, caller: Caller, thread_id: str) -> Response:
        """Answer what a thread is waiting on, and go on."""
        body = await self._policy.read(caller.request, Answers)
        if (thread := await self._threads.get(key_of(caller, thread_id))) is None:
            raise no_thread()
        config = Configurable(thread_id, context=body.context)
        request = await self._target.new_request(caller, None, config, idempotency_key(caller))
        self._target.take_answers(request, thread, body.answers or {})
        return await self._run(thread_id, request, body)

    async def _run(
        self, thread_id: str, request: RunRequest, body: NewMessage | Answers
    ) -> Response:
        target = self._target
        if body.stream and not body.wait:
            raise Refusal(422, "A stream waits for its turn. Send `stream` or `wait`, not both.")
        if body.stream:
            produce = partial(write_turn, target.turn_events(request), thread_id, target.offered)
            return SSEResponse(produce, target.admission.of(1), then=target.afterwards(request))
        with target.admission.of(1):
            if body.wait:
                return json_response(await target.invoke(request))
            id = await target.tell(request)
        response = json_response(Receipt(id, thread_id), 202, {"location": f"turns/{id}"})
        response.background = target.afterwards(request)
        return response

    async def delete_thread(self, caller: Caller, thread_id: str) -> Response:
        """Stop a thread's turn, and erase the thread with its mail and timers."""
        key = key_of(caller, thread_id)
        stopped = await (await self._target.actors(caller)).cancel(key)
        if not await self._threads.delete(key) and not stopped:
            raise no_thread()
        return json_response(Deleted(True))
