"""Who may call, with what, and how much."""

from __future__ import annotations

import codecs
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from ipaddress import ip_address
from typing import Any, Literal, TypeVar, get_args

import msgspec
from starlette.requests import Request
from starlette.types import Scope

from ._errors import Refusal

T = TypeVar("T")
Permission = Literal[
    "system_messages", "tool_calls", "image_urls", "state", "context", "list_threads"
]


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds on one set of routes. A request past one is refused before anything runs."""

    max_body_bytes: int = 4 * 2**20
    max_depth: int = 32
    max_messages: int = 1000
    max_batch: int = 64
    max_runs: int = 1024

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value < 1:
                raise ValueError(f"{name} must be at least 1.")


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


class Policy:
    def __init__(self, limits: Limits, allow: Collection[Permission]) -> None:
        self.limits, self.allow = limits, _names(allow)
        if unknown := self.allow - {*get_args(Permission)}:
            raise ValueError(
                f"allow has {min(unknown)!r}. Choose from {', '.join(get_args(Permission))}."
            )

    def require(self, permission: Permission, what: str) -> None:
        if permission not in self.allow:
            raise Refusal(
                422,
                f"A client may not send {what}. Leave that out of the request, or have the server "
                f"allow it: `enfold serve --allow {permission}`, or allow=[{permission!r}] in "
                "add_routes.",
            )

    async def read(self, request: Request, kind: type[T]) -> T:
        """The request's JSON body, within the limits. No body counts as an empty object."""
        body = await _read_body(request, self.limits.max_body_bytes)
        depth = self.limits.max_depth
        try:
            data = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8) or b"{}")
            too_deep = body.count(b"{") + body.count(b"[") > depth and _is_deeper(data, depth)
        except RecursionError:
            too_deep = True
        except ValueError as error:
            raise Refusal(422, f"The body is not JSON in UTF-8: {error}.") from None
        if too_deep:
            raise Refusal(422, f"The body is nested more than {depth} levels deep.")
        return fit(data, kind, "$")


def fit(data: Any, kind: type[T], where: str) -> T:
    try:
        return msgspec.convert(data, kind)
    except ValueError as error:
        problem, _, place = str(error).partition(" - at `$")
        raise Refusal(422, f"{problem[:200]} - at `{where}{place or '`'}") from None


async def _read_body(request: Request, limit: int) -> bytes:
    declared = request.headers.get("content-length", "")
    body = bytearray()
    if not (declared.isdecimal() and int(declared) > limit):
        async for chunk in (chunks := request.stream()):
            body += chunk
            if len(body) > limit:
                await chunks.aclose()
                break
        else:
            return bytes(body)
    raise Refusal(413, f"The body is over the limit of {limit} bytes.")


def _is_deeper(data: Any, depth: int) -> bool:
    level = [data] if isinstance(data, dict | list) else []
    for _ in range(depth):
        level = [
            item
            for node in level
            for item in (node.values() if type(node) is dict else node)
            if type(item) is dict or type(item) is list
        ]
    return bool(level)
