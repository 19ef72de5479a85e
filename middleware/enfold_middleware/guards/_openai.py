"""The classifier that `Moderation` uses by default."""

from __future__ import annotations

import os
from typing import Any

import msgspec

from enfold import AuthError, Run

_OPENAI = "https://api.openai.com/v1"
_ACCOUNT = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}


class _Result(msgspec.Struct):
    flagged: bool
    categories: dict[str, bool | None] = {}


class Endpoint:
    """OpenAI's /moderations, or a server that speaks it."""

    def __init__(self, model: str, base_url: str | None, api_key: str | None) -> None:
        self._given = model, base_url, api_key
        self._headers: dict[str, str] = {}
        if base_url is None:  # OpenAI's key goes to no other server
            found = {name: os.environ.get(one, "").strip() for name, one in _ACCOUNT.items()}
            self._headers = {name: value for name, value in found.items() if value}
            base_url, api_key = _OPENAI, api_key or os.environ.get("OPENAI_API_KEY")
            if not api_key:
                raise AuthError(
                    "Moderation has no key for OpenAI. Set OPENAI_API_KEY, or pass api_key= or a "
                    "classifier of your own."
                )
        self._url = f"{base_url.rstrip('/')}/moderations"
        self._model = model
        self._api_key = api_key

    def __reduce__(self) -> tuple[Any, ...]:
        """A key from the environment stays in this process. A given one takes its account along."""
        _, _, api_key = self._given
        return Endpoint, self._given, {"_headers": self._headers} if api_key else None

    def __deepcopy__(self, memo: object) -> Endpoint:
        return self  # The environment may have changed since it was read.

    async def classify(self, text: str, run: Run) -> list[str]:
        from enfold.models import post_json

        body = {"model": self._model, "input": text}
        reply = await post_json(run, self._url, body, api_key=self._api_key, headers=self._headers)
        result = msgspec.convert(reply["results"][0], _Result)
        if not result.flagged:
            return []
        return [name for name, flagged in result.categories.items() if flagged] or ["flagged"]
