"""Models, and the names that stand for them. Each adapter is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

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
    _MODULES = {
        "Anthropic": "._anthropic",
        "Bedrock": "._bedrock",
        "LangChainModel": "._langchain",
        "LocalModel": "._local",
        "OpenAIChat": "._openai",
        "OpenAIResponses": "._openai",
        "post_json": "._http",
    }

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_MODULES[name], __name__), name)
        return value

    def __dir__():
        return __all__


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
