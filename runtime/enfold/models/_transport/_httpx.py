"""The transport for trio, on the connections of httpcore2, which is httpx2's lower layer.

The library's pool looks at every connection for every request, so it only makes them here, and
the idle ones wait on a stack. httpx2 itself parses URLs and decompresses bodies.
"""

from __future__ import annotations

import ssl
from collections import deque
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, cast

import anyio
import httpcore2
import httpx2
from httpcore2 import AsyncConnectionInterface as Connection

from ...errors import TransportError
from . import IDLE_SECONDS, MAX_CONNECTING, MAX_CONNECTIONS, SOCKET_OPTIONS, closes_unannounced

_FAILURES = (
    httpcore2.NetworkError,
    httpcore2.ProtocolError,
    httpcore2.ProxyError,
    httpcore2.TimeoutException,
    httpx2.DecodingError,
    OSError,
)


class HttpxTransport:
    def __init__(self, proxy: str | None, tls: ssl.SSLContext | None) -> None:
        self._new_connection = httpcore2.AsyncConnectionPool(
            ssl_context=tls, proxy=_proxy(proxy, tls) if proxy else None, network_backend=_Backend()
        ).create_connection
        self._idle: deque[tuple[float, Connection]] = deque()
        self._slots = anyio.Semaphore(MAX_CONNECTIONS, fast_acquire=True)
        self._connecting = anyio.Semaphore(MAX_CONNECTING, fast_acquire=True)
        self._closed = False

    async def post(
        self,
        url: str,
        headers: dict[str, str],
        body: bytes,
        timeout: float,
        connect_timeout: float,
        method: str = "POST",
    ) -> _Response:
        target, host = _parse(url)
        timeouts = {"connect": connect_timeout, "read": timeout, "write": timeout}
        fields = [*{"host": host, **headers, "content-length": str(len(body))}.items()]
        request = httpcore2.Request(
            method, target, headers=fields, content=body, extensions={"timeout": timeouts}
        )
        while self._idle and self._idle[0][0] < anyio.current_time():
            await _close(self._idle.popleft()[1])
        await self._slots.acquire()
        try:
            # The library's timeout is for one read, so a head that trickles in would escape it.
            with anyio.fail_after(timeout):
                return await self._send(request)
        except BaseException as error:
            self._slots.release()
            if not isinstance(error, _FAILURES):
                raise
            failure = _failure(error)
        raise failure

    async def _send(self, request: httpcore2.Request) -> _Response:
        while True:
            reused = bool(self._idle)
            connection = self._idle.pop()[1] if reused else self._new_connection(request.url.origin)
            try:
                if reused:
                    response = await connection.handle_async_request(request)
                else:
                    response = await self._connect_and_send(connection, request)
                return _Response(self, connection, response)
            except httpcore2.ConnectionNotAvailable:
                continue  # the server closed it while it was idle, and nothing has been sent
            except BaseException:
                await _close(connection)
                raise

    async def _connect_and_send(
        self, connection: Connection, request: httpcore2.Request
    ) -> httpcore2.Response:
        connecting = True

        async def trace(event: str, info: dict[str, Any]) -> None:
            nonlocal connecting
            # Through a proxy, a CONNECT request comes first.
            sending = event.endswith("send_request_headers.started")
            if connecting and sending and info["request"].method != b"CONNECT":
                connecting = False
                self._connecting.release()

        request.extensions = {**request.extensions, "trace": trace}
        await self._connecting.acquire()
        try:
            return await connection.handle_async_request(request)
        finally:
            if connecting:
                self._connecting.release()

    async def release(self, connection: Connection, *, reusable: bool) -> None:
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
        self, pool: HttpxTransport, connection: Connection, response: httpcore2.Response
    ) -> None:
        self._pool = pool
        self._connection = connection
        self._response = response
        self.status = response.status
        self.headers: Mapping[str, str] = {
            name.decode().lower(): value.decode("latin-1") for name, value in response.headers
        }
        self._raw: AsyncGenerator[bytes] = aiter(cast(Any, response.stream))
        self._chunks = self._raw
        if "content-encoding" in self.headers:
            encoded = httpx2.Response(self.status, headers=response.headers, content=self._raw)
            self._chunks = encoded.aiter_bytes()

    async def receive(self) -> bytes:
        try:
            chunk = await anext(self._chunks, b"")
            if not chunk:
                await self._response.aclose()  # which makes the connection available
            return chunk
        except _FAILURES as error:
            failure = _failure(error)
        raise failure

    async def aclose(self) -> None:
        try:
            await self._chunks.aclose()
            await self._raw.aclose()
        finally:
            reusable = self._connection.is_available() and not closes_unannounced(self.headers)
            await self._pool.release(self._connection, reusable=reusable)


class _Backend(httpcore2.TrioBackend):
    async def connect_tcp(self, *args: Any, **kwargs: Any) -> _Gathering:
        kwargs["socket_options"] = SOCKET_OPTIONS
        return _Gathering(await super().connect_tcp(*args, **kwargs))


class _Gathering(httpcore2.AsyncNetworkStream):
    """Holds what is written until the next read, so a request's head and body leave as one."""

    def __init__(self, stream: httpcore2.AsyncNetworkStream) -> None:
        self._stream = stream
        self._held = b""

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._held += buffer

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        if self._held:
            with suppress(httpcore2.WriteError):  # a server may answer without reading it all
                await self._stream.write(self._held, timeout)
            self._held = b""
        return await self._stream.read(max_bytes, timeout)

    async def start_tls(self, *args: Any, **kwargs: Any) -> _Gathering:
        return _Gathering(await self._stream.start_tls(*args, **kwargs))

    async def aclose(self) -> None:
        await self._stream.aclose()

    def get_extra_info(self, info: str) -> Any:
        return self._stream.get_extra_info(info)


@lru_cache(maxsize=256)
def _parse(url: str) -> tuple[httpcore2.URL, str]:
    """The URL, and the Host header for it."""
    parts = httpx2.URL(url)
    target = httpcore2.URL(
        scheme=parts.raw_scheme, host=parts.raw_host, port=parts.port, target=parts.raw_path
    )
    return target, parts.netloc.decode()


def _proxy(url: str, tls: ssl.SSLContext | None) -> httpcore2.Proxy:
    return httpcore2.Proxy(_parse(url)[0], auth=httpx2.Proxy(url).raw_auth, ssl_context=tls)


async def _close(connection: Connection) -> None:
    with anyio.CancelScope(shield=True):  # a cancelled request must not leak its socket
        await connection.aclose()


def _failure(error: Exception) -> TransportError:
    if isinstance(error, httpcore2.TimeoutException | TimeoutError):
        return TransportError("The connection timed out.")
    cause: BaseException = error
    while not str(cause) and (deeper := cause.__cause__ or cause.__context__):
        cause = deeper  # trio's own errors have no text
    return TransportError(f"The connection failed: {type(error).__name__}: {cause}")
