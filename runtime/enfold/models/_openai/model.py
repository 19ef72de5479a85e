"""OpenAI's two APIs, at OpenAI, at Azure and at the servers that copy them."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from ..._values.files import EXTENSIONS, PDF
from .._common.remote import RemoteModel
from .._common.wire import Decoder, Json
from .chat_reply import ChatDecoder
from .chat_request import Dialect, chat_request
from .responses_reply import ResponsesDecoder
from .responses_request import responses_request
from .servers import COMPATIBLE, SERVERS, provider_at

if TYPE_CHECKING:
    from ..._api.requests import ModelRequest

_WITHOUT_VISION = re.compile(r"gpt-3|gpt-4(-\d|$)|o[13]-mini")


class _OpenAIModel(RemoteModel):
    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        provider: str | None = None,
        **options: Any,
    ) -> None:
        if provider is not None and provider not in SERVERS:
            raise ValueError(
                f"Unknown provider {provider!r}. Use one of {', '.join(SERVERS)}, or leave it "
                "out and pass base_url=."
            )
        self.provider = provider or (provider_at(base_url) if base_url else "openai")
        super().__init__(name, base_url=base_url, api_key=api_key, **options)
        self._dialect = Dialect(name, self.provider, self._issuer)

    def _locate(self, base_url: str | None) -> tuple[str, tuple[str, ...]]:
        if self.provider == COMPATIBLE:
            return base_url or "", ()  # a provider's key must not go to some other server
        server = SERVERS[self.provider]
        if self.provider == "azure":
            return _azure_url(base_url), server.key_variables
        url = base_url or os.environ.get(f"{self.provider.upper()}_BASE_URL") or server.url
        return url, server.key_variables

    def _key_headers(self, key: str) -> dict[str, str]:
        if self.provider == "azure" or "api-version=" in self._query:
            return {"api-key": key}
        return super()._key_headers(key)

    def _known_file_types(self) -> Collection[str]:
        takes_pdf = self.provider == COMPATIBLE or SERVERS[self.provider].pdf
        return (PDF,) if takes_pdf and not _WITHOUT_VISION.match(self.name) else ()

    def _enforces(self, request: ModelRequest) -> bool:
        if self._dialect.openai:
            return not self.name.startswith(("gpt-3", "gpt-4-")) and self.name != "gpt-4"
        # Elsewhere a schema is a grammar for the whole reply, which leaves no way to call a tool.
        known = self.provider == COMPATIBLE or SERVERS[self.provider].json_schema
        return known and not request.tools


def _azure_url(base_url: str | None) -> str:
    url = base_url or os.environ.get("AZURE_OPENAI_ENDPOINT")
    if not url:
        raise ValueError(
            "Azure needs the address of your resource, such as https://NAME.openai.azure.com. "
            "Set AZURE_OPENAI_ENDPOINT, or pass base_url=."
        )
    parts = urlsplit(url)
    return url if parts.path.strip("/") else parts._replace(path="/openai/v1").geturl()


class OpenAIChat(_OpenAIModel):
    """A model behind the Chat Completions API, at OpenAI or any compatible server.

    `provider` is a prefix such as "groq", and picks the address and the key's variable. Other
    keywords are the options of docs/models.md, or settings such as `temperature`.
    """

    def _prepare(self, request: ModelRequest, stream: bool) -> tuple[str, Json, Decoder]:
        body, prefix = chat_request(request, self._dialect, self.settings, stream=stream)
        return "/chat/completions", body, ChatDecoder(self.id, self._issuer, prefix)


class OpenAIResponses(_OpenAIModel):
    """A model behind the Responses API. It takes the same arguments as `OpenAIChat`.

    Nothing is stored at the provider: reasoning travels encrypted, in the history.
    """

    def _prepare(self, request: ModelRequest, stream: bool) -> tuple[str, Json, Decoder]:
        body = responses_request(request, self._dialect, self.settings, stream=stream)
        return "/responses", body, ResponsesDecoder(self.id, self._issuer)

    def _known_file_types(self) -> Collection[str]:
        known = super()._known_file_types()
        return EXTENSIONS.keys() if known and self._dialect.openai else known

    def _enforces(self, request: ModelRequest) -> bool:
        return self._dialect.openai and super()._enforces(request)
