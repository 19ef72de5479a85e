"""What a client may send, and how much."""

from __future__ import annotations

import codecs
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args

import msgspec
from starlette.requests import Request

from ._errors import Refusal

T = TypeVar("T")
Permission = Literal[
    "system_messages", "tool_calls", "image_urls", "state", "context", "edits", "list_threads"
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


class Policy:
    def __init__(self, limits: Limits, allow: Collection[Permission]) -> None:
        self.limits = limits
        self.allow = frozenset([allow] if isinstance(allow, str) else allow)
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
