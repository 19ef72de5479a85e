"""Models, and the names that stand for them. Each adapter is imported on first use."""

from typing import TYPE_CHECKING

from .._lazy import import_lazily
from ._base import Model
from ._names import resolve_model

if TYPE_CHECKING:
    from ._anthropic import Anthropic
    from ._bedrock import Bedrock
    from ._http import post_json
    from ._langchain import LangChainModel
    from ._local import LocalModel
    from ._openai import OpenAIChat, OpenAIResponses
else:
    import_lazily(
        globals(),
        Anthropic="._anthropic",
        Bedrock="._bedrock",
        LangChainModel="._langchain",
        LocalModel="._local",
        OpenAIChat="._openai",
        OpenAIResponses="._openai",
        post_json="._http",
    )

__all__ = [
    "Anthropic",
    "Bedrock",
    "LangChainModel",
    "LocalModel",
    "Model",
    "OpenAIChat",
    "OpenAIResponses",
    "post_json",
    "resolve_model",
]
