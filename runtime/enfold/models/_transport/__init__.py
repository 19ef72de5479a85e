"""HTTP for the adapters: aiohttp on asyncio and httpx2 on trio, each imported on first use.

A transport is the connection pool of one origin. It follows no redirect, keeps no cookie and
never repeats a request. Its failures are `TransportError`s that leave out the client's own
exception, whose repr can hold the request's headers.
"""

from __future__ import annotations

import os
import ssl
from collections.abc import Mapping
from functools import cache
from typing import Protocol
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from ..._asyncio_backend import native_task
from ...errors import TransportError

MAX_CONNECTIONS = 4096
MAX_CONNECTING = 100  # a TLS handshake takes milliseconds of CPU, so a burst of them times out
IDLE_SECONDS = 15.0


class Response(Protocol):
    status: int
    headers: Mapping[str, str]  # look a name up in lower case

    async def receive(self) -> bytes:
        """The next bytes of the body, or b"" at its end."""

    async def aclose(self) -> None:
        """Give the connection back, or drop it if the body was not read. Safe when cancelled."""


class Transport(Protocol):
    async def post(
        self, url: str, headers: dict[str, str], body: bytes, timeout: float, connect_timeout: float
    ) -> Response:
        """Send a request to an encoded URL. `timeout` limits each silence of the server."""

    async def aclose(self) -> None: ...


def open_transport(origin: str) -> Transport:
    proxy = _proxy_for(origin)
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
    return ssl.create_default_context()


def _proxy_for(origin: str) -> str | None:
    parts = urlsplit(origin)
    proxies = getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(parts.netloc):
        return None
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    if not proxy.startswith(("http://", "https://")):
        raise TransportError(
            f"The proxy variables name a {proxy.partition(':')[0]} proxy, and only HTTP proxies "
            f"are supported. Set {parts.scheme.upper()}_PROXY to one, or add {parts.hostname} to "
            "NO_PROXY.",
            retryable=False,
        )
    if not _is_readable(proxy):
        raise TransportError(
            "The proxy's address cannot be read; it is not shown, as it may hold a password. Set "
            f"{parts.scheme.upper()}_PROXY to http://user:password@host:port, with any special "
            "character in a part percent-encoded (/ as %2F, # as %23).",
            retryable=False,
        )
    return proxy


def _is_readable(proxy: str) -> bool:
    try:
        parts = urlsplit(proxy)
        # A bare /, ? or # in a password would have the user's name taken for the host.
        return bool(parts.hostname) and parts.port != 0 and "@" not in "".join(parts[2:])
    except ValueError:
        return False
