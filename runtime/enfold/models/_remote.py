"""Calling a model over HTTP: addresses, keys, and reading the reply as it arrives."""

from __future__ import annotations

import os
import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, ClassVar, Protocol
from urllib.parse import quote, urlsplit
from zlib import crc32

import anyio
import msgspec

from ..errors import AuthError, BadReplyError, BadRequestError, ModelError, TransportError
from ..events import Emit, ReasoningDelta, TextDelta
from ..messages import AssistantMessage
from ._base import Model
from ._failures import MAX_DETAIL, error_from_body
from ._sse import SSEParser
from ._transport import Response, open_transport
from ._wire import Decoder, Json, encode

if TYPE_CHECKING:
    from .._requests import ModelRequest
    from .._run import Run

MAX_REPLY_BYTES = 256 * 2**20
_HEADERS = {"content-type": "application/json", "user-agent": "enfold"}
_CUT_SHORT = "The stream was cut short."
# What a decoder trips over when JSON is malformed, or is not of the documented shape.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class Framing(Protocol):
    def feed(self, chunk: bytes) -> Iterator[bytes]: ...
    def close(self) -> Iterator[bytes]: ...


class RemoteModel(Model):
    """A model behind an HTTP API. A subclass supplies the wire format."""

    _framing: ClassVar[type[Framing]] = SSEParser
    _fixed_headers: ClassVar[tuple[tuple[str, str], ...]] = ()

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = 600.0,
        connect_timeout: float = 10.0,
        context_window: int | None = None,
        native_output: bool | None = None,
        settings: Mapping[str, Any] | None = None,
        **more_settings: Any,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"{type(self).__name__} needs the name of a model, not {name!r}.")
        if not (timeout > 0 and connect_timeout > 0):
            raise ValueError("timeout and connect_timeout are seconds, and must be above zero.")
        self.name = name
        self.timeout = timeout
        self.connect_timeout = connect_timeout
        self.context_window = context_window
        self.settings = {**(settings or {}), **more_settings}
        if reserved := self.settings.keys() & {"model", "messages", "input", "stream"}:
            raise ValueError(f"{min(reserved)!r} is set for each request, so it is not a setting.")
        if "max_retries" in self.settings:
            raise ValueError("A model makes one attempt. For retries, add ModelRetry middleware.")
        self._native_output = native_output
        url, self._key_variables = self._locate(base_url)
        self.base_url, self._query = _split_url(url)
        self._api_key = _checked_key(api_key) or self._key_from_environment()
        self._extra_headers = dict(self._fixed_headers) | _checked_headers(headers)
        # A gateway serves several vendors, each with signatures of its own.
        self._issuer = self._issuer_for(name.rpartition("/")[0])

    @abstractmethod
    def _locate(self, base_url: str | None) -> tuple[str, tuple[str, ...]]:
        """The base URL, and the variables that may hold the key for it."""

    @abstractmethod
    def _prepare(self, request: ModelRequest, stream: bool) -> tuple[str, Json, Decoder]:
        """The path under the base URL, the body, and the decoder for the reply."""

    @abstractmethod
    def _enforces(self, request: ModelRequest) -> bool:
        """Whether the provider is known to enforce this request's output schema."""

    def _key_headers(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"}

    async def _keyless_headers(self, url: str, body: bytes) -> dict[str, str]:
        # The providers' own servers are all on https; Ollama and other local ones need no key.
        has_own = self._extra_headers.keys() & {"authorization", "api-key", "x-api-key"}
        if self._key_variables and url.startswith("https:") and not has_own:
            raise AuthError(f"No API key. Set {self._key_variables[0]}, or pass api_key=.")
        return {}

    def _issuer_for(self, vendor: str) -> str:
        return f"{type(self).__name__}:{crc32(f'{self.base_url} {vendor}'.encode()):08x}"

    def _key_from_environment(self) -> str:
        return _checked_key(next(filter(None, map(os.environ.get, self._key_variables)), None))

    def supports_output_schema(self, request: ModelRequest) -> bool:
        return self._enforces(request) if self._native_output is None else self._native_output

    async def generate(self, request: ModelRequest, emit: Emit | None) -> AssistantMessage:
        headers: dict[str, str] = {}
        try:
            url, body, decoder = self._encode(request, emit is not None)
            key = self._api_key or self._key_from_environment()
            auth = self._key_headers(key) if key else await self._keyless_headers(url, body)
            headers = {**_HEADERS, **auth, **self._extra_headers}
            response = await _post(
                request.run, url, headers, body, self.timeout, self.connect_timeout
            )
            del body  # a waiting run should not hold a second copy of its history
            try:
                if response.status >= 300:
                    raise await _http_error(response, f"{self.provider} {self.base_url}")
                return await self._read(response, decoder, emit)
            finally:
                await response.aclose()
        except ModelError as error:
            if not error.model:  # else it came through `emit`, from a hook's own call
                _label(error, self.id, headers)
            raise

    def _encode(self, request: ModelRequest, stream: bool) -> tuple[str, bytes, Decoder]:
        try:
            path, body, decoder = self._prepare(request, stream)
            return f"{self.base_url}{path}{self._query}", encode(body), decoder
        except (TypeError, UnicodeEncodeError) as error:
            raise BadRequestError(f"The request cannot be written as JSON: {error}") from None

    async def _read(
        self, response: Response, decoder: Decoder, emit: Emit | None
    ) -> AssistantMessage:
        # Some servers stream unasked, and some never do.
        kind = response.headers.get("content-type", "")
        streamed = "stream" in kind or (emit is not None and not re.search("json|html", kind))
        if streamed:
            await _read_stream(response, self._framing(), decoder, emit)
        else:
            data = await _read_all(response)
        try:
            if not streamed:
                decoder.feed_whole(data)
            message = decoder.message()
        except _MALFORMED as error:
            raise _unreadable(error) from None
        if emit is not None and not streamed:
            if message.reasoning:
                await emit(ReasoningDelta(message.reasoning))
            if message.content:
                await emit(TextDelta(message.content))
        return message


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
    base, query = _split_url(url)
    auth = {"authorization": f"Bearer {key}"} if (key := _checked_key(api_key)) else {}
    sent = {**_HEADERS, **auth, **_checked_headers(headers)}
    try:
        response = await _post(run, base + query, sent, encode(body), timeout, min(timeout, 10.0))
        try:
            if response.status >= 300:
                raise await _http_error(response, base)
            data = await _read_all(response)
        finally:
            await response.aclose()
        try:
            return msgspec.json.decode(data)
        except _MALFORMED as error:
            raise _unreadable(error) from None
    except ModelError as error:
        _label(error, base, sent)
        raise


async def _post(
    run: Run, url: str, headers: dict[str, str], body: bytes, timeout: float, connect_timeout: float
) -> Response:
    origin = _origin(url)
    transport = run.connection((open_transport, origin), partial(open_transport, origin))
    try:
        return await transport.post(url, headers, body, timeout, connect_timeout)
    except TransportError as error:
        error.args = (f"No answer from {origin}. {error}",)
        raise


async def _read_all(response: Response) -> bytes:
    chunks, size = [], 0
    while chunk := await response.receive():
        chunks.append(chunk)
        size = _counted(size + len(chunk))
    return b"".join(chunks)


async def _read_stream(
    response: Response, framing: Framing, decoder: Decoder, emit: Emit | None
) -> None:
    size, chunk = 0, b"."
    while chunk and not decoder.done:
        chunk = await response.receive()
        size = _counted(size + len(chunk))
        for event in framing.feed(chunk) if chunk else framing.close():
            try:
                deltas = decoder.feed(event)
            except _MALFORMED as error:
                raise (_unreadable(error) if chunk else TransportError(_CUT_SHORT)) from None
            if emit is not None:
                for delta in deltas:
                    await emit(delta)
    if not decoder.is_complete():
        raise TransportError(_CUT_SHORT)
    if emit is not None:
        for delta in decoder.flush():
            await emit(delta)
    # The connection can be used again only once its body has ended, which is not worth much of
    # a wait, and whose failure takes nothing from the reply.
    with anyio.move_on_after(0.25):
        try:
            while chunk:
                chunk = await response.receive()
        except TransportError:
            return


def _counted(size: int) -> int:
    if size > MAX_REPLY_BYTES:
        raise BadReplyError(f"The reply is over {MAX_REPLY_BYTES} bytes long.", retryable=False)
    return size


async def _http_error(response: Response, source: str) -> ModelError:
    try:
        body = await _read_all(response)
    except TransportError:
        body = b""  # the status says more than the lost connection does
    if response.status < 400:
        body = b"The server redirects, and redirects are not followed. Use the final address."
    return error_from_body(body, response.status, response.headers, source=source)


def _unreadable(error: Exception) -> BadReplyError:
    return BadReplyError(f"The reply is not in this API's format: {type(error).__name__}: {error}")


def _label(error: ModelError, model: str, headers: dict[str, str]) -> None:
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


def _split_url(url: str) -> tuple[str, str]:
    """An encoded URL without a final slash, and its query with the "?"."""
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("The URL needs a scheme and a host, as in http://localhost:8080/v1.")
    if parts.username is not None:
        raise ValueError("The URL holds credentials. Pass them as api_key= or in headers=.")
    path = quote(parts.path.rstrip("/"), safe="/%:@")
    query = quote(parts.query, safe="/%:@=&+,")
    return f"{parts.scheme}://{parts.netloc}{path}", f"?{query}" if query else ""


def _checked_key(key: str | None) -> str:
    if not isinstance(key, str | None):
        raise TypeError(f"api_key is a string, not a {type(key).__name__}.")
    key = (key or "").strip()  # a key read from a file ends in a newline
    if not (key.isascii() and key.isprintable()):
        raise ValueError("The API key has a line break or a character outside ASCII in it.")
    return key


def _checked_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    checked = {name.lower(): value.strip() for name, value in (headers or {}).items()}
    for name, value in checked.items():
        if not (re.fullmatch(r"[a-z0-9_.-]+", name) and value.isascii() and value.isprintable()):
            raise ValueError(f"The header {name!r} must be one line of ASCII.")
    return checked
