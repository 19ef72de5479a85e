"""The routes on which an approver lists and answers the questions of other callers' threads."""

from __future__ import annotations

from typing import Any
from urllib.parse import unquote

from fastapi import Query, Response
from msgspec import Struct, structs

from .._values.typed_json import json_schema
from ..events import Interrupt
from ._agent import AgentTarget, key_of
from ._errors import Refusal, no_thread
from ._identity import called_by
from ._outgoing import Outcome
from ._responses import json_response
from ._routing import Caller, Routes, idempotency_key
from ._target import Configurable, ThreadId


class Pending(Struct):
    """`owner` is the id of the caller whose thread it is."""

    owner: str | None
    thread_id: str
    interrupts: list[Interrupt]


class PendingPage(Struct):
    """If `next` is not null, pass it as `after` for more."""

    approvals: list[Pending]
    next: str | None


class Decision(Struct):
    thread_id: ThreadId
    answers: dict[str, Any]
    owner: str | None = None


class ApproverRoutes:
    """On these routes, `caller.identity` is the approver."""

    def __init__(self, target: AgentTarget, *, has_owners: bool) -> None:
        self._target, self._threads, self._has_owners = target, target.agent.threads, has_owners

    def add_to(self, routes: Routes) -> None:
        page = [
            ("after", str, Query("", max_length=512)),
            ("limit", int, Query(100, ge=1, le=1000)),
        ]
        listed = json_schema(PendingPage)
        routes.add("GET", "/approvals", self.list_approvals, returns=listed, parameters=page)
        routes.add(
            "POST",
            "/approvals",
            self.answer_approval,
            body=json_schema(Decision),
            returns=json_schema(Outcome),
        )

    async def list_approvals(self, caller: Caller, after: str, limit: int) -> Response:
        """List the questions that other callers' threads wait on."""
        if not after.isprintable():
            raise Refusal(422, "`after` is the `next` of the page before.")
        page: list[Pending] = []
        while found := await self._threads.list(status="paused", after=after):
            for info in found:
                after = info.id
                if pending := await self._pending(info.id, caller.identity):
                    page.append(pending)
                if len(page) == limit:
                    return json_response(PendingPage(page, after))
        return json_response(PendingPage(page, None))

    async def _pending(self, key: str, approver: str | None) -> Pending | None:
        prefix, _, thread_id = key.rpartition("/")
        owner = unquote(prefix) or None
        if "/" in prefix or bool(prefix) != self._has_owners or owner == approver:
            return None
        thread = await self._threads.get(key)
        if thread is None or thread.agent != self._target.name:
            return None
        waiting = [one for one in thread.interrupts if self._target.needs_approver(one)]
        return Pending(owner, thread_id, self._target.offered(waiting)) if waiting else None

    async def answer_approval(self, caller: Caller) -> Response:
        """Answer the questions of another caller's thread, and wait for its turn to end.

        The turn runs as the thread's owner, and its reply is for the owner alone.
        """
        target = self._target
        body = await target.policy.read(caller.request, Decision)
        if body.owner == caller.identity:
            raise Refusal(403, "Another approver must answer the questions of your own threads.")
        if not body.answers:
            raise Refusal(422, "Send at least one answer, by the id of its question.")
        if bool(body.owner) != self._has_owners:
            raise no_thread()
        owner = structs.replace(caller, identity=body.owner or None)
        thread = await self._threads.get(key_of(owner, body.thread_id))
        if thread is None or thread.agent != target.name:
            raise no_thread()
        # The approver's keys must not meet those that the owner has used on this thread.
        if key := idempotency_key(caller):
            key = f"{caller.identity}\0{key}"
        request = await target.new_request(owner, None, Configurable(body.thread_id), key)
        target.take_answers(request, thread, body.answers, caller.identity)
        with target.admission.of(1), called_by(owner.identity):
            return json_response((await target.invoke(request)).response_metadata)
