"""One POST to a provider: its address and headers, its reply and its failures."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit

import anyio
import msgspec

from ...errors import BadReplyError, ModelError, TransportError
from .._transport import Response, open_transport
from .failures import MAX_DETAIL, error_from_body
from .wire import encode, writing_json

if TYPE_CHECKING:
    from ..._api.run import Run

MAX_REPLY_BYTES = 256 * 2**20
HEADERS = {"content-type": "application/json", "user-agent": "enfold"}
# What a decoder trips over when JSON is malformed, or is not of the documented shape.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


async def post_json(
    run: Run,
    url: str,
    body: Any,
    *,
    api_key: str | None = None,
    headers: Mapping[str, str] | None = None,
    timeout: float = 60.0,
) -> Any:
    """POST JSON over the run's connections, on either event loop, and return the JSON reply.

    This is for a provider's other endpoints, such as moderation. `api_key` is sent as a bearer
    token. It makes one attempt, and its failures are `ModelError`s.
    """
    base, query = split_url(url)
    auth = {"authorization": f"Bearer {key}"} if (key := checked_key(api_key)) else {}
    sent = {**HEADERS, **auth, **checked_headers(headers)}
    try:
        with writing_json():
            data = encode(body)
        response = await post(run, base + query, sent, data, timeout, min(timeout, 10.0))
        try:
            if response.status >= 300:
                raise await error_of(response, timeout)
            data = await read_all(response, timeout)
        finally:
            await response.aclose()
        try:
            return msgspec.json.decode(data)
        except MALFORMED as error:
            raise unreadable(error) from None
    except ModelError as error:
        label(error, base, sent)
        raise


async def post(
    run: Run, url: str, headers: dict[str, str], body: bytes, timeout: float, connect_timeout: float
) -> Response:
    origin = _origin(url)
    transport = run.connection((open_transport, origin), partial(open_transport, origin))
    try:
        return await transport.post(url, headers, body, timeout, connect_timeout)
    except TransportError as error:
        error.args = (f"No answer from {origin}. {error}",)
        raise


class Body:
    """Reads a reply, within its limits of size and time.

    Bytes alone do not reset the timeout, or a gateway's keep-alives would hold a call for ever.
    The reader calls `progressed` when they have turned out to be part of the reply.
    """

    __slots__ = ("_deadline", "_response", "_size", "_timeout")

    def __init__(self, response: Response, timeout: float) -> None:
        self._response = response
        self._timeout = timeout
        self._deadline: float | None = None
        self._size = 0

    def progressed(self) -> None:
        self._deadline = None

    async def receive(self) -> bytes:
        """The next bytes, or b"" at the end."""
        chunk = None
        if self._deadline is None:  # the transport's own timeout is right for this read
            self._deadline = time.monotonic() + self._timeout
            chunk = await self._response.receive()
        elif (time_left := self._deadline - time.monotonic()) > 0:
            with anyio.move_on_after(time_left):
                chunk = await self._response.receive()
        if chunk is None:
            raise TransportError(
                f"The connection timed out: the reply did not advance for {self._timeout:g} s. "
                "If the model needs longer, raise timeout=."
            )
        self._size += len(chunk)
        if self._size > MAX_REPLY_BYTES:
            raise BadReplyError(f"The reply is over {MAX_REPLY_BYTES} bytes long.", retryable=False)
        return chunk


async def read_all(response: Response, timeout: float) -> bytes:
    body, chunks = Body(response, timeout), []
    while chunk := await body.receive():
        chunks.append(chunk)
        if not chunk.isspace():
            body.progressed()
    return b"".join(chunks)


async def error_of(response: Response, timeout: float) -> ModelError:
    try:
        body = await read_all(response, timeout)
    except TransportError:
        body = b""  # the status says more than the lost connection does
    if response.status < 400:
        body = b"The server redirects, and redirects are not followed. Use the final address."
    return error_from_body(body, response.status, response.headers)


def unreadable(error: Exception) -> BadReplyError:
    return BadReplyError(f"The reply is not in this API's format: {type(error).__name__}: {error}")


def label(error: ModelError, model: str, headers: dict[str, str]) -> None:
    """Name the model in an error, and take out any key that the server repeated."""
    text = str(error)
    for name, value in headers.items():
        secret = value.removeprefix("Bearer ")
        if len(secret) >= 6 and re.search("auth|key|token|secret", name):
            text = text.replace(secret, "***")
    error.model = model
    error.args = (f"{model}: {text[:MAX_DETAIL]}",)


@lru_cache(maxsize=256)
def _origin(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}"


def split_url(url: str) -> tuple[str, str]:
    """An encoded URL, and its query with the "?"."""
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("The URL needs a scheme and a host, as in http://localhost:8080/v1.")
    if parts.username is not None:
        raise ValueError("The URL holds credentials. Pass them as api_key= or in headers=.")
    path = quote(parts.path, safe="/%:@")
    query = quote(parts.query, safe="/%:@=&+,")
    return f"{parts.scheme}://{parts.netloc}{path}", f"?{query}" if query else ""


def checked_key(key: str | None) -> str:
    if not isinstance(key, str | None):
        raise TypeError(f"api_key is a string, not a {type(key).__name__}.")
    key = (key or "").strip()  # a key read from a file ends in a newline
    if not (key.isascii() and key.isprintable()):
        raise ValueError("The API key has a line break or a character outside ASCII in it.")
    return key


def checked_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    checked = {name.lower(): value.strip() for name, value in (headers or {}).items()}
    for name, value in checked.items():
        if not (re.fullmatch(r"[a-z0-9_.-]+", name) and value.isascii() and value.isprintable()):
            raise ValueError(f"The header {name!r} must be one line of ASCII.")
    return checked
