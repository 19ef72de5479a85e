"""The transport for asyncio."""

from __future__ import annotations

import asyncio
import io
import socket
import ssl
from collections.abc import Mapping
from functools import lru_cache
from types import SimpleNamespace

import aiohttp
from yarl import URL

from ...errors import TransportError
from . import IDLE_SECONDS, MAX_CONNECTING, MAX_CONNECTIONS, SOCKET_OPTIONS, closes_unannounced

_FAILURES = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_LARGE_BODY = 2**20


class AiohttpTransport:
    def __init__(self, proxy: str | None, tls: ssl.SSLContext | None) -> None:
        self._connecting = asyncio.Semaphore(MAX_CONNECTING)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=MAX_CONNECTIONS,
                keepalive_timeout=IDLE_SECONDS,
                ssl=tls or True,
                socket_factory=_socket,
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=proxy,
            response_class=_ClientResponse,
            trace_configs=[_limit_on_connecting()],
        )

    async def post(
        self,
        url: str,
        headers: dict[str, str],
        body: bytes,
        timeout: float,
        connect_timeout: float,
        method: str = "POST",
    ) -> _Response:
        slot = _ConnectSlot(self._connecting)
        try:
            # aiohttp's read timeout does not cover a server that stops reading the request, and
            # it sets a new timer for every packet.
            async with asyncio.timeout(timeout):
                response = await self._session.request(
                    method,
                    _url(url),
                    headers=headers,
                    data=_payload(body) if method == "POST" else None,
                    timeout=_connect_within(connect_timeout),
                    allow_redirects=False,
                    trace_request_ctx=slot,
                )
        except _FAILURES as error:
            failure = _failure(error)
        else:
            return _Response(response, timeout)
        finally:
            slot.release()  # a connection that fails or is cancelled gives no signal of its end
        raise failure

    async def aclose(self) -> None:
        await self._session.close()


class _Response:
    """One timer watches all reads, and a body that came with the head needs none."""

    __slots__ = ("_deadline", "_loop", "_response", "_timeout", "_timer", "headers", "status")

    def __init__(self, response: aiohttp.ClientResponse, timeout: float) -> None:
        self._response = response
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._deadline: float | None = None  # None unless a read is under way
        self.status = response.status
        self.headers: Mapping[str, str] = response.headers

    async def receive(self) -> bytes:
        content = self._response.content
        self._deadline = self._loop.time() + self._timeout
        if self._timer is None and not content.is_eof():
            self._timer = self._loop.call_at(self._deadline, self._check)
        try:
            return await content.readany()
        except _FAILURES as error:
            failure = _failure(error)
        finally:
            self._deadline = None
        raise failure

    def _check(self) -> None:
        self._timer = None
        if self._deadline is None:  # nobody is reading, so the server is not the one who is slow
            return
        if self._deadline > self._loop.time():
            self._timer = self._loop.call_at(self._deadline, self._check)
        else:
            self._response.content.set_exception(TimeoutError())

    async def aclose(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._response.release()


class _ClientResponse(aiohttp.ClientResponse):
    async def start(self, connection: aiohttp.connector.Connection) -> aiohttp.ClientResponse:
        protocol = connection.protocol
        await super().start(connection)
        if protocol is not None and closes_unannounced(self.headers):
            if self.connection is None:  # the body came with the head: it is in the pool already
                protocol.close()
            else:
                protocol.force_close()
        return self


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    for option in SOCKET_OPTIONS:
        made.setsockopt(*option)
    return made


def _payload(body: bytes) -> aiohttp.Payload:
    """aiohttp warns of large bytes, and writes a stream in pieces that leave the loop free."""
    if len(body) <= _LARGE_BODY:
        return aiohttp.BytesPayload(body, content_type="application/json")
    return aiohttp.BytesIOPayload(io.BytesIO(body), content_type="application/json")


class _ConnectSlot:
    """One request's share of `MAX_CONNECTING`, which it holds only while it opens a connection."""

    __slots__ = ("_is_held", "_slots")

    def __init__(self, slots: asyncio.Semaphore) -> None:
        self._slots = slots
        self._is_held = False

    async def acquire(self) -> None:
        await self._slots.acquire()
        self._is_held = True

    def release(self) -> None:
        if self._is_held:
            self._is_held = False
            self._slots.release()


def _limit_on_connecting() -> aiohttp.TraceConfig:
    """aiohttp awaits these signals around a new connection, and not around one from its pool."""

    async def on_start(session: object, context: SimpleNamespace, params: object) -> None:
        await context.trace_request_ctx.acquire()

    async def on_end(session: object, context: SimpleNamespace, params: object) -> None:
        context.trace_request_ctx.release()

    config = aiohttp.TraceConfig()
    config.on_connection_create_start.append(on_start)
    config.on_connection_create_end.append(on_end)
    return config


@lru_cache(maxsize=256)
def _url(url: str) -> URL:
    return URL(url, encoded=True)  # as given, because a signature may cover it


@lru_cache(maxsize=32)
def _connect_within(seconds: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=None, sock_connect=seconds)


def _failure(error: Exception) -> TransportError:
    if isinstance(error, TimeoutError):
        return TransportError("The connection timed out.")
    # This error's text has the URL, which for a proxy includes its password.
    detail = error.message if isinstance(error, aiohttp.ClientResponseError) else error
    return TransportError(f"The connection failed: {type(error).__name__}: {detail}")
