"""HTTP for the adapters: aiohttp on asyncio and httpx2 on trio, each imported on first use.

A transport is the connection pool of one origin. It follows no redirect, keeps no cookie and
never repeats a request. Its failures are `TransportError`s that leave out the client's own
exception, whose repr can hold the request's headers.
"""

from __future__ import annotations

import os
import socket
import ssl
from collections.abc import Mapping
from functools import cache
from typing import Protocol

from ..._support.asyncio_backend import native_task
from ._proxies import proxy_for

MAX_CONNECTIONS = 4096
MAX_CONNECTING = 100  # a TLS handshake takes milliseconds of CPU, so a burst of them times out
IDLE_SECONDS = 15.0

# A reply that is not streamed leaves its connection silent for minutes, and a NAT gateway drops
# such a connection without a word. So probe it after a minute. TCP_KEEPALIVE is macOS's name.
_PROBES = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}
SOCKET_OPTIONS = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *(
        (socket.IPPROTO_TCP, getattr(socket, k), v)
        for k, v in _PROBES.items()
        if hasattr(socket, k)
    ),
]


class Response(Protocol):
    status: int
    headers: Mapping[str, str]  # look a name up in lower case

    async def receive(self) -> bytes:
        """The next bytes of the body, or b"" at its end."""

    async def aclose(self) -> None:
        """Give the connection back, or drop it if the body was not read. Safe when cancelled."""


class Transport(Protocol):
    async def post(
        self,
        url: str,
        headers: dict[str, str],
        body: bytes,
        timeout: float,
        connect_timeout: float,
        method: str = "POST",
    ) -> Response:
        """Send to an encoded URL. `timeout` limits the wait for the head, and each `receive`."""

    async def aclose(self) -> None: ...


def open_transport(origin: str) -> Transport:
    proxy = proxy_for(origin)
    tls = None
    if origin.startswith("https:") or (proxy or "").startswith("https:"):
        tls = _tls_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
    if native_task() is not None:
        from ._aiohttp import AiohttpTransport

        return AiohttpTransport(proxy, tls)
    from ._httpx import HttpxTransport

    return HttpxTransport(proxy, tls)


def closes_unannounced(headers: Mapping[str, str]) -> bool:
    """llama.cpp promises to keep a stream's connection, and closes it under the next request."""
    return headers.get("server") == "llama.cpp" and "content-length" not in headers


@cache
def _tls_context(*trusted: str | None) -> ssl.SSLContext:
    """One context for each setting of the variables that OpenSSL reads: loading one is slow."""
    if any(trusted):
        return ssl.create_default_context()
    # OpenSSL's own paths lack a company's certificates on macOS and Windows, and may be empty.
    from httpcore2 import default_ssl_context

    return default_ssl_context()
