"""The list of a caller's threads."""

from __future__ import annotations

import re
from collections import OrderedDict
from typing import Any, Literal

from fastapi import Query, Response
from msgspec import Struct

from .._values.history import stop_reason
from .._values.typed_json import json_schema
from ..stores import Status, ThreadInfo
from ..threads import Threads
from ._agent import prefix_of
from ._errors import Refusal
from ._responses import json_response
from ._routing import Caller, Routes

ShownStatus = Literal[Status, "incomplete"]
Order = Literal["id", "recent"]

REMEMBERED_THREADS = 10_000
_AT_ONCE = 1000


class ThreadSummary(Struct):
    id: str
    status: ShownStatus
    updated_at: float
    running: bool
    metadata: dict[str, Any]


class ThreadPage(Struct):
    """If `next` is not null, pass it as `after` for more."""

    threads: list[ThreadSummary]
    next: str | None


class ListingRoute:
    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._endings: OrderedDict[str, ShownStatus] = OrderedDict()  # by the thread's cursor

    def add_to(self, routes: Routes) -> None:
        filters = [
            ("status", ShownStatus, Query(None)),
            ("order", Order, Query("id")),
            ("after", str, Query("", max_length=200)),
            ("limit", int, Query(100, ge=1, le=_AT_ONCE)),
        ]
        page = json_schema(ThreadPage)
        routes.add("GET", "/threads", self.list_threads, returns=page, parameters=filters)

    async def list_threads(
        self, caller: Caller, status: ShownStatus | None, order: Order, after: str, limit: int
    ) -> Response:
        """List the caller's threads, in the order of their ids or with the most recent first."""
        prefix, stored = prefix_of(caller), "done" if status == "incomplete" else status
        place = _place(after, prefix, order)
        page: list[ThreadSummary] = []
        while found := await self._threads.list(
            status=stored, prefix=prefix, order=order, after=place, limit=limit + 1
        ):
            for one in found:
                # An id with a further "/" belongs to another caller.
                if "/" in (name := one.id.removeprefix(prefix)):
                    continue
                if status not in (None, shown := await self._status(one)):
                    continue
                if len(page) == limit:
                    last = page[-1]
                    more = last.id if order == "id" else f"{float(last.updated_at)!r}@{last.id}"
                    return json_response(ThreadPage(page, more))
                page.append(ThreadSummary(name, shown, one.updated_at, one.leased, one.metadata))
            place = found[-1].id if order == "id" else found[-1].cursor
        return json_response(ThreadPage(page, None))

    async def _status(self, info: ThreadInfo) -> ShownStatus:
        """Only its messages tell whether a thread's answer is whole, so they are read once."""
        if info.status != "done":
            return info.status
        if (known := self._endings.get(info.cursor)) is not None:
            return known
        thread = await self._threads.get(info.id)
        status: ShownStatus = "incomplete" if thread and stop_reason(thread.messages) else "done"
        self._endings[info.cursor] = status
        if len(self._endings) > REMEMBERED_THREADS:
            self._endings.popitem(last=False)
        return status


def _place(after: str, prefix: str, order: Order) -> str:
    """`after` with the store's id of its thread, in place of the caller's."""
    if not after:
        return ""
    match = re.fullmatch(r"([0-9]{1,11}\.[0-9]+@)(.+)" if order == "recent" else "()(.+)", after)
    if match is None or not after.isprintable():
        raise Refusal(422, "`after` is the `next` of the page before.")
    return match[1] + prefix + match[2]
