"""The transport for trio.

httpx2's pool looks at every connection for every request. So each connection gets an httpx2
transport of its own here, and the idle ones wait on a stack.
"""

from __future__ import annotations

import ssl
from collections import deque
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import anyio
import httpx2

from ...errors import TransportError
from . import IDLE_SECONDS, MAX_CONNECTING, MAX_CONNECTIONS, closes_unannounced

_FAILURES = (httpx2.HTTPError, OSError)
_ONE = httpx2.Limits(max_connections=1, keepalive_expiry=None)
_url = lru_cache(maxsize=256)(httpx2.URL)


class HttpxTransport:
    def __init__(self, proxy: str | None, tls: ssl.SSLContext | None) -> None:
        self._tls = tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # unused without https
        self._proxy = None
        if proxy:
            secure = proxy.startswith("https:")
            self._proxy = httpx2.Proxy(proxy, ssl_context=self._tls if secure else None)
        self._idle: deque[tuple[float, httpx2.AsyncHTTPTransport]] = deque()
        self._slots = anyio.Semaphore(MAX_CONNECTIONS, fast_acquire=True)
        self._connecting = anyio.Semaphore(MAX_CONNECTING, fast_acquire=True)
        self._closed = False

    async def post(
        self, url: str, headers: dict[str, str], body: bytes, timeout: float, connect_timeout: float
    ) -> _Response:
        timeouts = {"connect": connect_timeout, "read": timeout, "write": timeout}
        request = httpx2.Request(
            "POST", _url(url), headers=headers, content=body, extensions={"timeout": timeouts}
        )
        while self._idle and self._idle[0][0] < anyio.current_time():
            await _close(self._idle.popleft()[1])
        await self._slots.acquire()
        reused = bool(self._idle)
        connection = self._idle.pop()[1] if reused else self._connection()
        try:
            if reused:
                response = await connection.handle_async_request(request)
            else:
                response = await self._connect_and_send(connection, request)
        except BaseException as error:
            await self.release(connection, reusable=False)
            if not isinstance(error, _FAILURES):
                raise
            failure = _failure(error)
        else:
            return _Response(self, connection, response)
        raise failure

    def _connection(self) -> httpx2.AsyncHTTPTransport:
        return httpx2.AsyncHTTPTransport(verify=self._tls, proxy=self._proxy, limits=_ONE)

    async def _connect_and_send(
        self, connection: httpx2.AsyncHTTPTransport, request: httpx2.Request
    ) -> httpx2.Response:
        connecting = True

        async def trace(event: str, info: dict[str, Any]) -> None:
            nonlocal connecting
            # Through a proxy, a CONNECT request comes first.
            sending = event.endswith("send_request_headers.started")
            if connecting and sending and info["request"].method == b"POST":
                connecting = False
                self._connecting.release()

        request.extensions["trace"] = trace
        await self._connecting.acquire()
        try:
            return await connection.handle_async_request(request)
        finally:
            if connecting:
                self._connecting.release()

    async def release(self, connection: httpx2.AsyncHTTPTransport, *, reusable: bool) -> None:
        self._slots.release()
        if reusable and not self._closed:
            self._idle.append((anyio.current_time() + IDLE_SECONDS, connection))
        else:
            await _close(connection)

    async def aclose(self) -> None:
        self._closed = True
        while self._idle:
            await _close(self._idle.pop()[1])


class _Response:
    def __init__(
        self, pool: HttpxTransport, connection: httpx2.AsyncHTTPTransport, response: httpx2.Response
    ) -> None:
        self._pool = pool
        self._connection = connection
        self._chunks = response.aiter_bytes()
        self._ended = False
        self.status = response.status_code
        self.headers: Mapping[str, str] = response.headers

    async def receive(self) -> bytes:
        try:
            chunk = await anext(self._chunks, b"")
        except _FAILURES as error:
            failure = _failure(error)
        else:
            self._ended = not chunk
            return chunk
        raise failure

    async def aclose(self) -> None:
        try:
            if not self._ended:
                await self._unwind()
        finally:
            reusable = self._ended and not closes_unannounced(self.headers)
            await self._pool.release(self._connection, reusable=reusable)

    async def _unwind(self) -> None:
        """Finish httpx2's nested generators: `aclose` would leave the inner ones to the GC."""
        # The shield keeps an outer cancellation from being raised in place of this one.
        with anyio.CancelScope(shield=True) as scope:
            scope.cancel()
            try:
                async for _ in self._chunks:
                    pass
            except _FAILURES:
                return


async def _close(connection: httpx2.AsyncHTTPTransport) -> None:
    with anyio.CancelScope(shield=True):  # a cancelled request must not leak its socket
        await connection.aclose()


def _failure(error: Exception) -> TransportError:
    if isinstance(error, httpx2.TimeoutException):
        return TransportError("The connection timed out.")
    cause: BaseException = error
    while not str(cause) and (deeper := cause.__cause__ or cause.__context__):
        cause = deeper  # trio's own errors have no text
    return TransportError(f"The connection failed: {type(error).__name__}: {cause}")
