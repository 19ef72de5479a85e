"""The few frames of an event stream that wait between its producer and the socket."""

from __future__ import annotations

import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
from starlette.types import Send

from .._support.asyncio_backend import native_task
from .._support.concurrency import reraise, task_group
from .._support.notifier import Notifier

Write = Callable[[bytes], Awaitable[None]]

PING_SECONDS = 15.0
STALL_SECONDS = 60.0
BURST_SECONDS = 0.001  # frames that are closer than this are sent together
WAITING_FRAMES = 16


class Outbox:
    """The producer sends a lone frame itself. Another task joins and sends those of a burst.

    On trio that task sends them all, because hypercorn shields its writes there: a run that wrote
    for itself could not be stopped while its client reads nothing.
    """

    def __init__(self, send: Send) -> None:
        self._send = send
        self._frames: list[bytes] = []
        self._filled, self._emptied, self._ended = Notifier(), Notifier(), Notifier()
        self._producer_may_send = native_task() is not None
        self._written_at, self._was_alone = -math.inf, True  # of the last frame
        self._sending_since: float | None = None
        self._is_closed = self._is_delivered = False
        self._send_error: Exception | None = None

    async def carry(self, produce: Callable[[Write], Awaitable[None]]) -> None:
        """Run `produce(write)`, and cancel it if the client stops reading. Then call `finish`."""
        async with task_group() as group:
            self._scope = group.cancel_scope
            # In the request's own task, each frame would resume all of the app's middleware.
            group.start_soon(self._produce, produce, name="enfold events")
            group.start_soon(self._deliver, name="enfold outbox")
            await self._watch()
        if self._send_error is not None:
            reraise(self._send_error)

    async def finish(self) -> None:
        """Send the last frames with the end of the body, unless the stream has broken off."""
        if self._is_delivered:
            with suppress(OSError), anyio.move_on_after(STALL_SECONDS):
                await self._send({"type": "http.response.body", "body": b"".join(self._frames)})

    async def _produce(self, produce: Callable[[Write], Awaitable[None]]) -> None:
        await produce(self._write)
        self._is_closed = True
        self._filled.notify()

    async def _write(self, frame: bytes) -> None:
        now = time.monotonic()
        is_alone = now - self._written_at > BURST_SECONDS
        is_calm = is_alone and self._was_alone  # One burst is often followed by another.
        self._written_at, self._was_alone = now, is_alone
        if is_calm and self._producer_may_send and not (self._frames or self._sending_since):
            await self._send_now(frame, now)
            self._written_at = time.monotonic()  # Or a slow send would make each frame look lone.
            return
        self._frames.append(frame)
        self._filled.notify()
        if len(self._frames) >= WAITING_FRAMES:
            await self._emptied.wait()

    async def _deliver(self) -> None:
        while not self._is_closed:
            if self._frames and not self._sending_since:
                body, self._frames = b"".join(self._frames), []
                self._emptied.notify()
                await self._send_now(body, time.monotonic())
            else:
                await self._filled.wait()
        self._is_delivered = not self._scope.cancel_called
        self._ended.notify()

    async def _send_now(self, body: bytes, now: float) -> None:
        self._sending_since = now
        try:
            await self._send({"type": "http.response.body", "body": body, "more_body": True})
        except Exception as error:  # The producer must not take it for a failure of its run.
            if not isinstance(error, OSError):  # That is how some servers say that the client left.
                self._send_error = error
            self._scope.cancel()
            await anyio.lowlevel.checkpoint()
        finally:
            self._sending_since = None
            if self._frames:
                self._filled.notify()

    async def _watch(self) -> None:
        """Keep proxies from closing a quiet stream, and drop a client that reads nothing."""
        while not self._is_delivered:
            stalled_for = time.monotonic() - self._sending_since if self._sending_since else 0
            if stalled_for >= STALL_SECONDS:
                self._scope.cancel()
                return
            with anyio.move_on_after(min(PING_SECONDS, STALL_SECONDS - stalled_for)):
                await self._ended.wait()
            if not (self._frames or self._sending_since or self._is_closed):
                self._frames.append(b": ping\n\n")
                self._filled.notify()
