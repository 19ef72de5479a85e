"""One session with a server: its requests, its list of tools, and its end."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import anyio
import httpx2
import mcp
from mcp import types
from mcp.client.oauth import OAuthError
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from .._support.concurrency import task_group, unwrap
from .._support.notifier import Notifier
from ._errors import ConnectionLostError, MCPServerError, NotRunError
from ._leniency import mend_replies
from ._questions import Askers
from ._transports import Endpoint, Program, Reply

logger = logging.getLogger("enfold.mcp")

T = TypeVar("T")

RELIST_EVERY = 60.0  # Not every server announces that its tools have changed.
_RELIST_WAIT = 2.0


class Backoff:
    """Delays that double while something keeps failing soon after its start."""

    def __init__(self) -> None:
        self._delay = 0.0

    def after(self, lasted: float) -> float:
        self._delay = 0.05 if lasted > 10 else min(max(2 * self._delay, 0.05), 30)
        return self._delay


class Session:
    """`settled` is set once it is up or has failed, and `ended` once it takes no more calls."""

    client: mcp.Client

    def __init__(
        self,
        transport: Program | Endpoint,
        mode: str,
        timeout: float,
        on_tools: Callable[[list[types.Tool]], None],
    ) -> None:
        self._transport, self._mode, self._timeout = transport, mode, timeout
        self._on_tools = on_tools
        self.settled, self.ended = anyio.Event(), anyio.Event()
        self.has_opened = self.is_stateless = False
        self.failure: BaseException | None = None
        self.askers = Askers()
        self._requests = 0
        self._changes = self._changes_listed = 0
        self._progress = Notifier()
        self._opening = Reply()

    @property
    def is_open(self) -> bool:
        return self.has_opened and not self.ended.is_set()

    async def hold(self) -> None:
        """Open the session, and keep it until it has ended and its last request is answered."""
        client = mcp.Client(
            self._transport.open(self.ended.set),
            mode=self._mode,
            validate_tool_results=False,
            cache=None,
            middleware=[mend_replies],
            message_handler=self._on_message,
            elicitation_callback=self.askers.on_question,
        )
        try:
            with anyio.move_on_after(self._timeout) as scope, self._opening:
                async with client as self.client:
                    self._on_tools(await self._list_tools())
                    scope.deadline = float("inf")
                    await self._serve()
                    scope.cancel()  # A server that is gone must not hold up the goodbye.
        except Exception as error:
            self.failure = unwrap(error)
        finally:
            self.ended.set()
            self.settled.set()

    async def _serve(self) -> None:
        self.is_stateless = self.client.protocol_version in MODERN_PROTOCOL_VERSIONS
        self.has_opened = True
        self.settled.set()
        async with task_group() as tasks:
            tasks.start_soon(self._follow_tools)
            offered = self.client.server_capabilities.tools
            if self.is_stateless and offered is not None and offered.list_changed:
                tasks.start_soon(self._subscribe)
            await self.ended.wait()
            tasks.cancel_scope.cancel()
        self._progress.notify()
        while self._requests:  # Closing now would leave their outcomes unknown.
            await self._progress.wait()

    def why_not_open(self) -> MCPServerError:
        if self.failure is None:
            cause, remedy = f"no answer in {self._timeout:g} s", "Raise connect_timeout="
        else:
            cause, remedy = str(self.failure) or type(self.failure).__name__, self._transport.remedy
            if self._opening.status >= 300:
                cause = f"HTTP {self._opening.status}: {cause}"
        label = self._transport.label
        return MCPServerError(f"Cannot connect to the MCP server {label}: {cause}. {remedy}.")

    async def request(self, name: str, send: Callable[[], Awaitable[T]]) -> T:
        """The server's result or its `MCPError`. Anything else is an `MCPServerError`."""
        server = f"The MCP server {self._transport.label}"
        if not self.is_open:
            raise NotRunError(f"{server} has stopped, so {name!r} was not run.")
        self._requests += 1
        try:
            with Reply() as reply:
                return await send()
        except OAuthError as error:
            raise MCPServerError(f"{server} could not authorize {name!r}: {error}") from error
        except mcp.ConnectionClosedError as error:
            # After a reply has begun, a refused connection is only a failure to resume it.
            refused = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
            if refused and not reply.status:
                self.ended.set()
                raise NotRunError(f"{server} is out of reach, so {name!r} was not run.") from error
            raise ConnectionLostError(
                f"{server} has stopped or closed the connection, so the outcome of {name!r} is "
                "unknown. The call is not repeated."
            ) from error
        except mcp.MCPError as error:
            answered = f"{server} answered HTTP {reply.status}"
            if reply.ends_session:
                self.ended.set()
                raise NotRunError(f"{answered} ({error}), so {name!r} was not run.") from error
            if not reply.is_foreign:
                raise
            if reply.status in (401, 403):
                problem = f"{answered}, so {name!r} was not run. {self._transport.remedy}."
                raise MCPServerError(problem) from error
            problem = f"{answered} with no result, so the outcome of {name!r} is unknown."
            raise ConnectionLostError(problem) from error
        finally:
            self._requests -= 1
            if self.ended.is_set():
                self._progress.notify()

    # The list of tools

    async def tools_listed(self) -> None:
        """Wait a little for changes that were announced, since a call may unlock more tools."""
        if self._changes_listed < (announced := self._changes):
            with anyio.move_on_after(_RELIST_WAIT):
                while self._changes_listed < announced and self.is_open:
                    await self._progress.wait()

    def _note_change(self) -> None:
        self._changes += 1
        self._progress.notify()

    async def _on_message(self, message: Any) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._note_change()

    async def _subscribe(self) -> None:
        """Without sessions, a server announces changes only on a stream that the client opens."""
        backoff = Backoff()
        while True:
            started = anyio.current_time()
            with suppress(Exception):  # Whatever cut the stream, the remedy is to open another.
                async with self.client.listen(tools_list_changed=True) as changes:
                    self._note_change()  # One may have been missed while there was no stream.
                    async for _ in changes:
                        pass  # `_on_message` gets them too.
            self._note_change()
            await anyio.sleep(backoff.after(anyio.current_time() - started))

    async def _follow_tools(self) -> None:
        while True:
            with anyio.move_on_after(RELIST_EVERY):
                while self._changes_listed == self._changes:
                    await self._progress.wait()
            announced = self._changes
            try:
                with anyio.fail_after(self._timeout):
                    self._on_tools(await self.request("tools/list", self._list_tools))
            except Exception as error:
                logger.info("The tools of %s stay as they were: %s", self._transport.label, error)
            self._changes_listed = announced
            self._progress.notify()
            await anyio.sleep(0.05)  # Some servers announce a change whenever they are listed.

    async def _list_tools(self) -> list[types.Tool]:
        page = await self.client.list_tools()
        tools, cursors = list(page.tools), set()
        while page.next_cursor and page.next_cursor not in cursors:
            cursors.add(page.next_cursor)
            page = await self.client.list_tools(cursor=page.next_cursor)
            tools += page.tools
        return tools
