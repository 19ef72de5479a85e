"""A model behind an HTTP API: its options, its key, and reading its reply as it arrives."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Protocol
from zlib import crc32

import anyio
import msgspec

from ..._api.model import Model
from ..._values.deltas import whole_calls, whole_texts
from ..._values.files import bare_type
from ...errors import AuthError, ModelError, TransportError
from ...events import Emit
from ...messages import AssistantMessage, File
from .._profiles import Api, Profile, traits_of
from .._transport import Response
from . import http as _http
from .failures import as_profile_says
from .keys import ApiKey, Key, headers_from_environment, key_from_environment, key_from_function
from .sse import SSEParser
from .surrogates import SurrogateJoiner
from .wire import KEEP_ALIVE, Decoder, Json, encode, writing_json

if TYPE_CHECKING:
    from ..._api.requests import ModelRequest

_CUT_SHORT = "The stream was cut short."


class Framing(Protocol):
    def feed(self, chunk: bytes) -> Iterator[bytes]: ...
    def close(self) -> Iterator[bytes]: ...


class RemoteModel(Model):
    """A model behind an HTTP API. A subclass supplies the wire format."""

    _api: ClassVar[Api]
    _framing: ClassVar[type[Framing]] = SSEParser
    _fixed_headers: ClassVar[tuple[tuple[str, str], ...]] = ()

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: ApiKey = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = 600.0,
        connect_timeout: float = 10.0,
        context_window: int | None = None,
        native_output: bool | None = None,
        file_types: Collection[str] | None = None,
        profiles: Profile | Iterable[Profile] = (),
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
        url, is_providers = self._locate(base_url)
        base, self._query = _http.split_url(url)
        self.base_url = base.rstrip("/")
        own: list[Profile] = [profiles] if isinstance(profiles, Profile) else [*profiles]
        if file_types is not None:
            kinds = [file_types] if isinstance(file_types, str) else file_types
            own.append(Profile(file_types=[kind.lower() for kind in kinds]))
        self.traits = traits_of(self.provider, name, self._api, base, own)
        if not is_providers:  # a provider's key must not go to some other server
            self.traits = msgspec.structs.replace(
                self.traits, key_variables=(), header_variables={}
            )
        self._key_function = api_key if callable(api_key) else None
        secret = "" if callable(api_key) else _http.checked_key(api_key)
        self._key = Key(secret) if secret else key_from_environment(self.traits)
        self._extra_headers = dict(self._fixed_headers) | _http.checked_headers(headers)
        # A gateway serves several vendors, each with signatures of its own.
        self._issuer = self._issuer_for(name.rpartition("/")[0])

    @abstractmethod
    def _locate(self, base_url: str | None) -> tuple[str, bool]:
        """The base URL, and whether the provider's key from the environment may go to it."""

    @abstractmethod
    def _prepare(self, request: ModelRequest, stream: bool) -> tuple[str, Json, Decoder]:
        """The path under the base URL, the body, and the decoder for the reply."""

    def _enforces(self, request: ModelRequest) -> bool:
        """Whether the provider is known to enforce this request's output schema."""
        native = self.traits.native_output
        return native == "always" or (native == "without_tools" and not request.tools)

    def _key_headers(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"}

    async def _keyless_headers(self, url: str, body: bytes) -> dict[str, str]:
        # The providers' own servers are all on https; Ollama and other local ones need no key.
        has_own = self._extra_headers.keys() & {"authorization", "api-key", "x-api-key"}
        if self.traits.key_variables and url.startswith("https:") and not has_own:
            variables = " or ".join(self.traits.key_variables)
            raise AuthError(f"No API key. Set {variables}, or pass api_key=.")
        return {}

    def _issuer_for(self, vendor: str) -> str:
        return f"{type(self).__name__}:{crc32(f'{self.base_url} {vendor}'.encode()):08x}"

    def supports_output_schema(self, request: ModelRequest) -> bool:
        return self._enforces(request) if self._native_output is None else self._native_output

    def supports_file(self, file: File) -> bool:
        # As text, a text file reaches the model whole and as the guards read it, whereas providers
        # cap the number of documents and the rows of a table.
        return bare_type(file) in self.traits.file_types and file.text is None

    async def generate(self, request: ModelRequest, emit: Emit | None) -> AssistantMessage:
        headers: dict[str, str] = {}
        try:
            url, body, decoder = self.encode(request, emit is not None)
            headers = await self.headers_for(url, body)
            response = await _http.post(
                request.run, url, headers, body, self.timeout, self.connect_timeout
            )
            del body  # a waiting run should not hold a second copy of its history
            try:
                if response.status >= 300:
                    raise await _http.error_of(response, self.timeout)
                return await self._read(response, decoder, emit)
            finally:
                await response.aclose()
        except ModelError as error:
            # An error that names a model already came through `emit`, from a hook's call to another
            # model.
            if error.model:
                raise
            failure = as_profile_says(error, self.traits)
            _http.label(failure, self.id, headers)
        # Raised here, it has no earlier error for its context, with a key still in the text.
        raise failure

    def url_for(self, path: str) -> str:
        return f"{self.base_url}{path}{self._query}"

    async def headers_for(self, url: str, body: bytes) -> dict[str, str]:
        """The headers of a request to this model's server, with its key."""
        if self._key_function is None:
            key = self._key or key_from_environment(self.traits)
        else:
            key = await key_from_function(self._key_function, self.timeout)
        if key is None:
            auth = await self._keyless_headers(url, body)
        elif key.is_token:
            auth = {"authorization": f"Bearer {key.secret}"}
        else:
            auth = self._key_headers(key.secret)
        account = headers_from_environment(self.traits)
        return {**_http.HEADERS, **auth, **account, **self._extra_headers}

    def encode(self, request: ModelRequest, stream: bool) -> tuple[str, bytes, Decoder]:
        """The URL and the body of a request, and the decoder for its reply."""
        with writing_json():
            path, body, decoder = self._prepare(request, stream)
            return self.url_for(path), encode(body), decoder

    async def _read(
        self, response: Response, decoder: Decoder, emit: Emit | None
    ) -> AssistantMessage:
        # Some servers stream unasked, and some never do.
        kind = response.headers.get("content-type", "")
        streamed = "stream" in kind or (emit is not None and not re.search("json|html", kind))
        if streamed:
            await _read_stream(response, self._framing(), decoder, emit, self.timeout)
        else:
            data = await _http.read_all(response, self.timeout)
        try:
            if not streamed:
                decoder.read_whole(data)
            message = decoder.message()
        except _http.MALFORMED as error:
            raise _http.unreadable(error) from None
        if emit is not None and not streamed:
            for text in whole_texts(message):
                await emit(text)
        if emit is not None:
            for delta in whole_calls(message, decoder.streamed.with_arguments if streamed else ()):
                await emit(delta)
        return message


async def _read_stream(
    response: Response, framing: Framing, decoder: Decoder, emit: Emit | None, timeout: float
) -> None:
    body, chunk, joiner = _http.Body(response, timeout), b".", SurrogateJoiner()
    while chunk and not decoder.done:
        chunk = await body.receive()
        for event in framing.feed(chunk) if chunk else framing.close():
            try:
                try:
                    deltas = decoder.feed(event)
                except msgspec.DecodeError:
                    deltas = decoder.feed(joiner.mend(event))
            except _http.MALFORMED as error:
                raise (_http.unreadable(error) if chunk else TransportError(_CUT_SHORT)) from None
            if deltas is not KEEP_ALIVE:
                body.progressed()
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
