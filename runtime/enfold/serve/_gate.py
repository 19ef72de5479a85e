"""Which hosts and web pages may call."""

from __future__ import annotations

from collections.abc import Collection
from functools import lru_cache
from ipaddress import ip_address

from starlette.types import ASGIApp, Receive, Scope, Send

from ._errors import Refusal
from ._responses import PLAIN


def _names(given: Collection[str]) -> frozenset[str]:
    names = [given] if isinstance(given, str) else given
    return frozenset(name.lower().rstrip("/") for name in names)


@lru_cache(maxsize=64)
def _is_loopback(host: str) -> bool:
    try:
        address = ip_address(host.strip("[]"))
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Gate:
    """Keeps other web pages out.

    A browser names the page in `Origin`. A page can pass for this server's own by pointing its
    domain at 127.0.0.1, but `Host` then has that domain.
    """

    def __init__(self, hosts: Collection[str], origins: Collection[str]) -> None:
        self._hosts, self.origins = _names(hosts), _names(origins)

    def check(self, scope: Scope) -> None:
        host, origin = "", None
        for key, value in scope["headers"]:
            if key == b"host":
                host = value.decode("latin-1").lower()
            elif key == b"origin":
                origin = value.decode("latin-1").lower()
        name = host if host.endswith("]") else host.rsplit(":", 1)[0]
        server = scope.get("server")
        checked = self._hosts or (server and _is_loopback(server[0]))
        if checked and not _is_loopback(name) and self._hosts.isdisjoint((name, host, "*")):
            raise Refusal(
                403,
                "This server does not answer to that Host. Its owner can name it in "
                "allowed_hosts, or with `enfold serve --allow-host`.",
            )
        if origin is None or origin.partition("://")[2] == host:
            return
        if self.origins.isdisjoint((origin, "*")):
            raise Refusal(
                403,
                "Pages of that Origin may not call this server. Its owner can name it in "
                "allowed_origins, or with `enfold serve --allow-origin`.",
            )


def gate_schema(app: ASGIApp, gate: Gate) -> ASGIApp:
    """FastAPI serves the OpenAPI document itself, past the routes' own check."""

    async def gated(scope: Scope, receive: Receive, send: Send) -> None:
        answer = app
        if scope["type"] == "http" and scope["path"].endswith("/openapi.json"):
            try:
                gate.check(scope)
            except Refusal as refusal:
                answer = PLAIN.response(refusal)
        await answer(scope, receive, send)

    return gated
