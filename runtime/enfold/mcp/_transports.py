"""The two ways to reach a server: a program's pipes, and streamable HTTP."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpx2
import mcp
import msgspec
from mcp.client.streamable_http import streamable_http_client

from .._support.concurrency import task_group

# The client makes the server a process group, but kills that only if the server lingers. This
# kills it whenever the server ends, so that nothing it started stays behind or holds its pipes.
_SUPERVISOR = '"$@"; kill -s KILL -- -$$'

# The specification has 404 for a session that the server does not know. Many servers send another
# 4xx, with words such as "No valid session ID provided" or "Server not initialized".
_UNKNOWN_SESSION = re.compile(rb"session|initializ", re.IGNORECASE)
# A redeploy may also bring a server that speaks another version of the protocol.
_OTHER_VERSION = re.compile(rb"unsupported protocol version|missing session id", re.IGNORECASE)


class Program:
    """A server that speaks on stdio."""

    remedy = "Check its command and stderr"

    def __init__(
        self, name: str, args: Sequence[str], env: Mapping[str, str], cwd: str | None
    ) -> None:
        self._name, self._args, self._env, self._cwd = name, args, dict(env), cwd
        self.label = Path(name).name  # Errors leave out the arguments, which may hold a key.

    @asynccontextmanager
    async def open(self, on_close: Callable[[], None]) -> AsyncIterator[Any]:
        """Start the program. Its messages are relayed, since the client does not report its end."""
        relay, relayed = anyio.create_memory_object_stream[Any]()

        async def pass_on(messages: Any) -> None:
            with relay, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in messages:
                    await relay.send(message)
            on_close()

        with relay, relayed:
            # None inherits the real stderr. A process cannot be given a notebook's `sys.stderr`.
            pipes = mcp.stdio_client(self._parameters(), errlog=None)  # type: ignore[arg-type]
            async with pipes as (incoming, outgoing), task_group() as tasks:
                tasks.start_soon(pass_on, incoming)
                yield relayed, outgoing
                tasks.cancel_scope.cancel()

    def _parameters(self) -> mcp.StdioServerParameters:
        name = self._name
        if os.path.dirname(name):
            name = os.path.abspath(os.path.join(self._cwd or "", name))
        program = shutil.which(name, path=self._env.get("PATH"))
        if program is None:
            raise FileNotFoundError("there is no such program; its arguments go in a list after it")
        command = [program, *self._args]
        if os.name == "posix":
            command = ["/bin/sh", "-c", _SUPERVISOR, "sh", *command]
        return mcp.StdioServerParameters(
            command=command[0], args=command[1:], env=self._env, cwd=self._cwd
        )


class Endpoint:
    """A server that speaks streamable HTTP."""

    remedy = "Check its URL, headers and auth"

    def __init__(
        self, url: str, headers: Mapping[str, str], auth: httpx2.Auth | None, connect_timeout: float
    ) -> None:
        self._url, self._auth, self._connect_timeout = url, auth, connect_timeout
        self._headers = {name: value.strip() for name, value in headers.items()}
        if not all(value.isascii() and value.isprintable() for value in self._headers.values()):
            raise ValueError("Each header must be one line of ASCII.")
        if not isinstance(auth, httpx2.Auth | None):
            raise TypeError(
                "auth must be an httpx2.Auth, such as those in mcp.client.oauth. For a token, "
                "pass BearerAuth(token)."
            )
        # Errors leave out the rest of the URL, which may hold a key.
        self.label = urlsplit(url).netloc.rpartition("@")[2]

    @asynccontextmanager
    async def open(self, on_close: Callable[[], None]) -> AsyncIterator[Any]:
        """`on_close` goes unused: over HTTP, only a request finds out that a session is over."""
        http = httpx2.AsyncClient(
            headers=self._headers,
            auth=self._auth,
            # How long a tool may take, and how many run at once, is for middleware to say.
            timeout=httpx2.Timeout(None, connect=self._connect_timeout),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
            event_hooks={"response": [_note_reply]},
        )
        transport = streamable_http_client(
            self._url, http_client=http, max_sse_event_size=None, keep_open_on_network_error=True
        )
        async with http, transport as streams:
            yield streams


class Reply:
    """How a request was answered over HTTP, which the client's errors leave out.

    Enter it around the request. The client sends each request in its caller's context.
    """

    status = 0
    is_foreign = False  # Whether something else than the MCP server answered, such as a gateway.
    ends_session = False

    def __enter__(self) -> Reply:
        self._token = _REPLY.set(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        _REPLY.reset(self._token)


_REPLY: ContextVar[Reply | None] = ContextVar("enfold.mcp.reply", default=None)


async def _note_reply(response: httpx2.Response) -> None:
    request, status, reply = response.request, response.status_code, _REPLY.get()
    # An OAuth flow makes requests of its own, and those do not accept a stream.
    is_mcp = request.method == "POST" and "event-stream" in request.headers.get("accept", "")
    # While a call runs, the answers to the server's own requests are posted in its context too.
    if reply is None or not is_mcp or (reply.status == 200 and not await _is_request(request)):
        return
    reply.status, reply.ends_session = status, False
    if status < 400:
        kind = response.headers.get("content-type", "").lower()
        is_result = status == 200 and kind.startswith(("application/json", "text/event-stream"))
        reply.is_foreign = not is_result
        return
    body = (await response.aread())[:2000]
    reply.is_foreign = status not in (400, 404, 422, 500) or b'"jsonrpc"' not in body
    if status < 500 and "mcp-session-id" in request.headers:
        reply.ends_session = status == 404 or bool(_UNKNOWN_SESSION.search(body))
    elif status == 400:
        reply.ends_session = bool(_OTHER_VERSION.search(body))


async def _is_request(request: httpx2.Request) -> bool:
    message = msgspec.json.decode(await request.aread())
    return "id" in message and "method" in message
