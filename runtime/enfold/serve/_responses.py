"""Sending JSON and server-sent events, and noticing that the client has left."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import anyio
from starlette.background import BackgroundTask
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .._api.run import CALLER
from .._support.asyncio_backend import native_task
from .._support.concurrency import task_group
from .._values.schema import to_json
from ._asyncio_backend import Beside
from ._errors import Refusal, as_refusal
from ._identity import called_by
from ._outbox import Outbox, Write

T = TypeVar("T")


def json_response(
    data: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(data), status, headers, "application/json")


def frame(name: str | None, data: Any, id: str | None = None) -> bytes:
    """One server-sent event."""
    text = to_json(data)
    if not text.isascii():  # JSON allows these raw, but httpx takes them for line ends
        for mark in "\u2028\u2029\x85":
            text = text.replace(mark.encode(), b"\\u%04x" % ord(mark))
    head = (f"event: {name}\n" if name else "") + (f"id: {id}\n" if id else "")
    return b"%bdata: %b\n\n" % (head.encode(), text)


class ErrorStyle:
    """How a family of routes words a failure, before its stream has begun and after."""

    def response(self, refusal: Refusal) -> Response:
        return json_response(refusal.body(), refusal.status, refusal.headers)

    def frame(self, refusal: Refusal) -> bytes:
        return frame("error", refusal.event())


PLAIN = ErrorStyle()


async def _cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()


async def while_connected(receive: Receive, work: Callable[..., Awaitable[T]], *args: Any) -> T:
    """Await `work`, and cancel it if the client leaves."""
    if native_task() is not None:
        scope = anyio.CancelScope()
        async with Beside(_cancel_on_disconnect(receive, scope)):
            with scope:
                return await work(*args)
        raise ClientDisconnect
    async with task_group() as group:
        group.start_soon(_cancel_on_disconnect, receive, group.cancel_scope)
        result = await work(*args)
        group.cancel_scope.cancel()
        return result
    raise ClientDisconnect


class SSEResponse(Response):
    """Runs `produce(write)` inside `admission`, for as long as the client stays.

    `StreamingResponse` would pull from a generator, which must not hold a cancel scope across a
    `yield`. Here the producer is a plain coroutine, so it may own any `async with`.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        produce: Callable[[Write], Awaitable[None]],
        admission: AbstractContextManager[Any] | None = None,
        style: ErrorStyle = PLAIN,
        headers: Mapping[str, str] | None = None,
        then: BackgroundTask | None = None,
    ) -> None:
        self._produce, self._style = produce, style
        self._admission = admission or nullcontext()
        self._caller = CALLER.get()  # the response is sent after its route has returned
        self.status_code, self.background = 200, then
        self.init_headers(
            {"cache-control": "no-cache", "x-accel-buffering": "no", **(headers or {})}
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as stack:
            try:
                stack.enter_context(self._admission)
            except Refusal as refusal:
                await self._style.response(refusal)(scope, receive, send)
                return
            start = {"status": self.status_code, "headers": self.raw_headers}
            await send({"type": "http.response.start", **start})
            outbox = Outbox(send)
            with suppress(ClientDisconnect):
                await while_connected(receive, outbox.carry, partial(self._fill, stack))
                await outbox.finish()
        if self.background is not None:
            await self.background()

    async def _fill(self, admitted: ExitStack, write: Write) -> None:
        with admitted, called_by(self._caller):  # the run's place is free as soon as it ends
            try:
                await self._produce(write)
            except Exception as error:
                await write(self._style.frame(as_refusal(error)))
