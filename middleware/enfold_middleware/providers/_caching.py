"""Asking the provider to cache the prompt."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Literal

from enfold import Middleware, ModelFlow, ModelRequest

from .._calling import maybe_await
from .._options import check_count, one_of


class PromptCaching(Middleware):
    """Have the provider cache the tools, the system prompt and the conversation so far.

    This sets only a hint. The adapter that gets the request places its provider's markers, so a
    fallback never sees another provider's, and a provider without a cache sees nothing.

    `ttl` is how long an entry should last at least. `prompt_cache_key`, which only OpenAI uses,
    may be a function of the request.
    """

    def __init__(
        self,
        ttl: Literal["5m", "1h"] = "5m",
        *,
        min_messages_to_cache: int = 0,
        prompt_cache_key: str | Callable[[ModelRequest], str | Awaitable[str]] | None = None,
    ) -> None:
        one_of("ttl", ttl, "5m", "1h")
        check_count("min_messages_to_cache", min_messages_to_cache, 0)
        self.ttl = ttl
        self.min_messages_to_cache = min_messages_to_cache
        self.prompt_cache_key = prompt_cache_key

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        if len(request.messages) >= self.min_messages_to_cache:
            key = self.prompt_cache_key
            hint = {
                "ttl": self.ttl,
                "key": await maybe_await(key(request)) if callable(key) else key,
            }
            request = request.replace(hints={**request.hints, "cache": hint})
        yield request
