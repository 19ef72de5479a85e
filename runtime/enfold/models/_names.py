"""From a name such as "openai:gpt-5.5" to a model."""

from __future__ import annotations

import sys
from typing import Any

from .._api.model import Model

# What the same providers are called in LangChain's `init_chat_model`.
_ALIASES = {
    "azure_openai": "azure",
    "bedrock_converse": "bedrock",
    "google_genai": "gemini",
    "mistralai": "mistral",
}


def resolve_model(model: Model | str | Any) -> Model:
    """The model that a name such as "openai:gpt-5.5", or a LangChain chat model, stands for."""
    if isinstance(model, Model):
        return model
    if isinstance(model, str):
        return _named(model)
    # Whoever holds a LangChain model has imported LangChain already.
    runnables = sys.modules.get("langchain_core.runnables.base")
    if runnables is not None and isinstance(model, runnables.Runnable):
        from ._langchain.model import LangChainModel

        return LangChainModel(model)
    raise TypeError(
        'A model is a name such as "openai:gpt-5.5", a Model or a LangChain chat model; '
        f"this {type(model).__name__} is none of them. For a function, use "
        "enfold.testing.FunctionModel."
    )


def _named(model: str) -> Model:
    from ._profiles import addresses

    prefix, _, name = model.strip().partition(":")
    prefix = _ALIASES.get(prefix, prefix)
    if prefix == "local":
        from ._local import LocalModel

        return LocalModel(name or None)
    if name and prefix == "anthropic":
        from ._anthropic.model import Anthropic

        return Anthropic(name)
    if name and prefix == "bedrock":
        from ._bedrock.model import Bedrock

        return Bedrock(name)
    provider = prefix.removesuffix("-responses")
    if name and provider in addresses():
        from ._openai.model import OpenAIChat, OpenAIResponses

        if provider == prefix:
            chat = OpenAIChat(name, provider=provider)
            if not (chat.traits.needs_responses and _serves_both(chat.base_url)):
                return chat
        return OpenAIResponses(name, provider=provider)
    known = ", ".join(sorted([*addresses(), "anthropic", "bedrock", "openai-responses"]))
    raise ValueError(
        f'Unknown model {model!r}. Write "local", or "PROVIDER:NAME" as in "openai:gpt-5.5", with '
        f"one of these providers: {known}. For another server, pass "
        "OpenAIChat(name, base_url=...) from enfold.models."
    )


def _serves_both(url: str) -> bool:
    """A gateway, and the URL of one of Azure's deployments, may have only Chat Completions."""
    from urllib.parse import urlsplit

    from ._profiles import COMPATIBLE, provider_at

    is_regional = (urlsplit(url).hostname or "").endswith(".api.openai.com")
    return is_regional or (provider_at(url) != COMPATIBLE and "/deployments/" not in url)
