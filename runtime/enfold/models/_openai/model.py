"""OpenAI's two APIs, at OpenAI, at Azure and at the servers that copy them."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from .._common.keys import ApiKey
from .._common.remote import RemoteModel
from .._common.wire import Decoder, Json
from .._profiles import COMPATIBLE, addresses, provider_at
from .chat_reply import ChatDecoder
from .chat_request import Dialect, chat_request
from .responses_reply import ResponsesDecoder
from .responses_request import responses_request

if TYPE_CHECKING:
    from ..._api.requests import ModelRequest


class _OpenAIModel(RemoteModel):
    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: ApiKey = None,
        provider: str | None = None,
        **options: Any,
    ) -> None:
        if provider is not None and provider not in addresses():
            raise ValueError(
                f"Unknown provider {provider!r}. Use one of {', '.join(addresses())}, or leave "
                "it out and pass base_url=."
            )
        self.provider = provider or (provider_at(base_url) if base_url else "openai")
        super().__init__(name, base_url=base_url, api_key=api_key, **options)
        self._dialect = Dialect(name, self._issuer, self.traits)

    def _locate(self, base_url: str | None) -> tuple[str, bool]:
        if self.provider == "azure":
            return _azure_url(base_url), True
        url = base_url or os.environ.get(f"{self.provider.upper()}_BASE_URL")
        return url or addresses()[self.provider], self.provider != COMPATIBLE

    def _key_headers(self, key: str) -> dict[str, str]:
        if self.provider == "azure" or "api-version=" in self._query:
            return {"api-key": key}
        return super()._key_headers(key)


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
    keywords are the manual's model options, or settings such as `temperature`.
    """

    _api = "chat"

    def _prepare(self, request: ModelRequest, stream: bool) -> tuple[str, Json, Decoder]:
        body, prefix = chat_request(request, self._dialect, self.settings, stream=stream)
        return "/chat/completions", body, ChatDecoder(self.id, self._issuer, prefix, self.traits)


class OpenAIResponses(_OpenAIModel):
    """A model behind the Responses API. It takes the same arguments as `OpenAIChat`.

    Nothing is stored at the provider: reasoning travels encrypted, in the history.
    """

    _api = "responses"

    def _prepare(self, request: ModelRequest, stream: bool) -> tuple[str, Json, Decoder]:
        body = responses_request(request, self._dialect, self.settings, stream=stream)
        return "/responses", body, ResponsesDecoder(self.id, self._issuer, self.traits)
