"""Asking the provider to cache the prompt."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from enfold import Middleware, ModelFlow, ModelRequest


class PromptCaching(Middleware):
    """Have the provider cache the tools, the system prompt and the conversation so far.

    This sets only a hint. The adapter that gets the request places its provider's markers, so a
    fallback never sees another provider's, and a provider without a cache sees nothing.

    `ttl` is how long an entry should last at least. `key`, or a function of the request that
    gives it, is OpenAI's `prompt_cache_key`.
    """

    def __init__(
        self,
        ttl: Literal["5m", "1h"] = "5m",
        *,
        min_messages: int = 0,
        key: str | Callable[[ModelRequest], str] | None = None,
    ) -> None:
        if ttl not in ("5m", "1h"):
            raise ValueError(f'ttl is "5m" or "1h", not {ttl!r}.')
        self.ttl = ttl
        self.min_messages = min_messages
        self.key = key

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        if len(request.messages) >= self.min_messages:
            key = self.key(request) if callable(self.key) else self.key
            hint = {"ttl": self.ttl, "key": key}
            request = request.replace(hints={**request.hints, "cache": hint})
        yield request
