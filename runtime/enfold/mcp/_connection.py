"""Keeping a session open with a server, across its restarts."""

from __future__ import annotations

import logging
from collections.abc import Callable

import anyio
import anyio.abc
import mcp
from mcp import types

from .._support.notifier import Notifier
from ._session import Backoff, Session
from ._transports import Endpoint, Program

logger = logging.getLogger("enfold.mcp")

_LONGEST_WAIT = 2.0  # A call waits at most this long for the next attempt to start.


class Connection:
    """A series of sessions.

    Each lives in a task of its own. There, a failing transport cannot cancel the agent's block,
    and asyncio's `task.cancel()` cannot cut the server's shutdown short.
    """

    _session: Session

    def __init__(
        self,
        transport: Program | Endpoint,
        timeout: float,
        tasks: anyio.abc.TaskGroup,
        on_tools: Callable[[list[types.Tool]], None],
    ) -> None:
        self._transport, self._timeout = transport, timeout
        self._tasks, self._on_tools = tasks, on_tools
        self._wanted = anyio.Event()
        self._attempted = Notifier()
        self._mode = "auto"
        self._is_closed = self._needs_back_channel = False

    async def open(self) -> None:
        await self._attempt()
        has_exited = isinstance(self._session.failure, mcp.ConnectionClosedError)
        if has_exited and isinstance(self._transport, Program):
            # Some older programs exit when they are asked for their version before the handshake.
            self._mode = "legacy"
            await self._attempt()
        if not self._session.has_opened:
            raise self._session.why_not_open() from self._session.failure
        self._tasks.start_soon(self._reconnect)

    async def session(self) -> Session:
        """The open session. If there is none, wait for one attempt to open another."""
        if not self._session.is_open and not self._is_closed:
            self._wanted.set()
            await self._attempted.wait()
        if not self._session.has_opened:
            raise self._session.why_not_open() from self._session.failure
        return self._session

    def use_handshake(self, stateless: Session) -> None:
        """Go over to the older protocol, in which a server can ask in the middle of a call."""
        self._needs_back_channel = True
        stateless.ended.set()

    async def _attempt(self) -> None:
        mode = "legacy" if self._needs_back_channel else self._mode
        session = Session(self._transport, mode, self._timeout, self._on_tools)
        self._tasks.start_soon(session.hold)
        await session.settled.wait()
        self._needs_back_channel &= session.has_opened  # The server may speak only the newer one.
        self._session, self._wanted = session, anyio.Event()
        self._attempted.notify()

    async def _reconnect(self) -> None:
        backoff = Backoff()
        try:
            while True:
                opened = anyio.current_time()
                await self._session.ended.wait()
                delay = backoff.after(anyio.current_time() - opened)
                if self._session.has_opened:
                    logger.warning("Lost the MCP server %s. Reconnecting.", self._transport.label)
                else:
                    logger.warning("%s Trying again.", self._session.why_not_open())
                with anyio.move_on_after(delay):
                    await anyio.sleep(_LONGEST_WAIT)
                    await self._wanted.wait()
                await self._attempt()
        finally:
            self._is_closed = True
            self._attempted.notify()
