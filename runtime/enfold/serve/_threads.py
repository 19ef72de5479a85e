"""A caller's threads: reading, messaging, resuming, cancelling and deleting them."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal

from fastapi import Path, Query, Response
from msgspec import UNSET, Struct, UnsetType

from .._loop.result import stop_reason
from .._run.answers import checked_answers
from .._values.typed_json import json_schema
from ..errors import ResumeError
from ..events import Interrupt
from ..messages import StopReason, SystemMessage
from ..stores import Status
from ..threads import Thread
from ._agent import AgentTarget, RunRequest, key_of, prefix_of
from ._approvals import check_decisions
from ._errors import Refusal, no_thread
from ._events import write_events
from ._outgoing import Tokens, message, tokens
from ._responses import SSEResponse, json_response, while_connected
from ._routing import Caller, Routes, Schema, with_fields
from ._target import MAX_THREAD_ID, Configurable


class NewMessage(Struct):
    input: Any
    stream: bool = False
    state: dict[str, Any] | None = None
    context: Any = None


class Answers(Struct):
    """Answers go by interrupt id. With none, a run that was cancelled or failed goes on."""

    answers: dict[str, Any] | None = None
    stream: bool = False
    context: Any = None


class ThreadView(Struct):
    """`interrupts` are the pending approvals and questions. `usage` is that of the last run.

    If that run gave no whole answer, `status` is "incomplete" and `stop_reason` says why.
    """

    id: str
    status: Literal[Status, "incomplete"]
    messages: list[dict[str, Any]]
    interrupts: list[Interrupt]
    turns: int
    usage: Tokens
    updated_at: float
    stop_reason: StopReason | UnsetType = UNSET


class ThreadSummary(Struct):
    id: str
    status: Status
    updated_at: float


class ThreadPage(Struct):
    """If `next` is not null, pass it as `after` for more."""

    threads: list[ThreadSummary]
    next: str | None


class Cancelled(Struct):
    cancelled: bool


class Deleted(Struct):
    deleted: bool


_EVENTS = (
    "The answer; with `stream`, the run's events and then `end` or `error`. The events are `text`, "
    "`reasoning`, `tool_call`, `withdrawn`, `reply`, `tool_start`, `tool_end`, `progress`, "
    "`paused`, and `subagent`, whose `event` is one of a subagent's."
)


class ThreadRoutes:
    def __init__(self, target: AgentTarget) -> None:
        self._target, self._policy, self._threads = target, target.policy, target.agent.threads

    def add_to(self, routes: Routes, *, listing: bool) -> None:
        target = self._target
        if listing:
            filters = [
                ("status", Status, Query(None)),
                ("after", str, Query("", max_length=MAX_THREAD_ID)),
                ("limit", int, Query(100, ge=1, le=1000)),
            ]
            page = json_schema(ThreadPage)
            routes.add("GET", "/threads", self.list_threads, returns=page, parameters=filters)
        one = "/threads/{thread_id}"
        add = partial(routes.add, parameters=[("thread_id", str, Path(max_length=MAX_THREAD_ID))])
        run = partial(add, "POST", returns=target.output_schema, streams=_EVENTS)
        new = with_fields(NewMessage, input=target.input_schema)
        add("GET", one, self.read_thread, returns=json_schema(ThreadView))
        run(f"{one}/messages", self.send_message, body=self._as_allowed(new))
        run(f"{one}/resume", self.resume, body=self._as_allowed(json_schema(Answers)))
        add("POST", f"{one}/cancel", self.cancel, returns=json_schema(Cancelled))
        add("DELETE", one, self.delete_thread, returns=json_schema(Deleted))

    def _as_allowed(self, schema: Schema) -> Schema:
        for name in {"state", "context"} - self._policy.allow:
            schema["properties"].pop(name, None)
        return schema

    async def list_threads(
        self, caller: Caller, status: Status | None, after: str, limit: int
    ) -> Response:
        """List the caller's threads, in the order of their ids."""
        if not after.isprintable():
            raise Refusal(422, "`after` is the `next` of the page before.")
        prefix = prefix_of(caller)
        page: list[ThreadSummary] = []
        cursor = prefix + after
        while len(page) <= limit:
            found = await self._threads.list(status=status, prefix=prefix, after=cursor, limit=1000)
            for one in found:
                # An id with a further "/" belongs to another caller.
                if "/" not in (name := one.id.removeprefix(prefix)):
                    page.append(ThreadSummary(name, one.status, one.updated_at))
            if len(found) < 1000:
                break
            cursor = found[-1].id
        more = page[limit - 1].id if len(page) > limit else None
        return json_response(ThreadPage(page[:limit], more))

    async def _thread(self, caller: Caller, thread_id: str) -> Thread:
        if (thread := await self._threads.get(key_of(caller, thread_id))) is None:
            raise no_thread()
        return thread

    async def read_thread(self, caller: Caller, thread_id: str) -> Response:
        """Read a thread's history and what it is waiting on."""
        thread = await self._thread(caller, thread_id)
        shown = "system_messages" in self._policy.allow
        messages = [
            message(one) for one in thread.messages if shown or not isinstance(one, SystemMessage)
        ]
        usage = tokens(thread.usage)
        waiting, turns = self._target.offered(thread.interrupts), thread.turns
        view = ThreadView(
            thread_id, thread.status, messages, waiting, turns, usage, thread.updated_at
        )
        if thread.status == "done" and (reason := stop_reason(thread.messages)):
            view.status, view.stop_reason = "incomplete", reason
        return json_response(view)

    async def send_message(self, caller: Caller, thread_id: str) -> Response:
        """Send a message to a thread, which is made if it is new."""
        body = await self._policy.read(caller.request, NewMessage)
        config = Configurable(thread_id, body.state, body.context)
        return await self._run(
            caller, self._target.prepare(caller, body.input, config), body.stream
        )

    async def resume(self, caller: Caller, thread_id: str) -> Response:
        """Answer what a thread is waiting on, and go on."""
        body = await self._policy.read(caller.request, Answers)
        request = self._target.new_request(
            caller, None, Configurable(thread_id, context=body.context)
        )
        thread = await self._thread(caller, thread_id)
        answers, waiting = body.answers or {}, self._target.offered(thread.interrupts)
        check_decisions(answers, waiting, self._policy)
        request.answers = answers or None
        try:
            if not await self._target.retries.is_recorded(request):
                checked_answers(answers, waiting)
        except ResumeError as error:
            known = {one.id for one in waiting}.issuperset(answers)
            raise Refusal(422 if known else 409, str(error)[:1000]) from None
        return await self._run(caller, request, body.stream)

    async def _run(self, caller: Caller, request: RunRequest, stream: bool) -> Response:
        target = self._target
        if stream:
            return SSEResponse(
                lambda write: write_events(
                    target.events(request), request.thread_id, target.offered, write
                ),
                target.admission.of(1),
            )
        with target.admission.of(1):
            return json_response(
                await while_connected(caller.request.receive, target.invoke, request)
            )

    async def cancel(self, caller: Caller, thread_id: str) -> Response:
        """Stop a thread's run, and drop the messages that wait behind it."""
        return json_response(Cancelled(await self._target.cancel(key_of(caller, thread_id))))

    async def delete_thread(self, caller: Caller, thread_id: str) -> Response:
        """Stop a thread's run, and erase the thread."""
        key = key_of(caller, thread_id)
        stopped = await self._target.cancel(key)
        if not await self._threads.delete(key) and not stopped:
            raise no_thread()
        return json_response(Deleted(True))
