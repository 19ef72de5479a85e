"""Models, and the names that stand for them. Each adapter is imported on first use."""

from typing import TYPE_CHECKING

from .._api.model import Model
from .._support.lazy import import_lazily
from ._names import resolve_model

if TYPE_CHECKING:
    from ._anthropic.model import Anthropic
    from ._batch.model import BatchModel
    from ._bedrock.model import Bedrock
    from ._common.http import post_json
    from ._langchain.model import LangChainModel
    from ._local import LocalModel
    from ._openai.model import OpenAIChat, OpenAIResponses
    from ._profiles import PROFILES, Profile
else:
    import_lazily(
        globals(),
        Anthropic="._anthropic.model",
        BatchModel="._batch.model",
        Bedrock="._bedrock.model",
        LangChainModel="._langchain.model",
        LocalModel="._local",
        OpenAIChat="._openai.model",
        OpenAIResponses="._openai.model",
        PROFILES="._profiles",
        Profile="._profiles",
        post_json="._common.http",
    )

__all__ = [
    "PROFILES",
    "Anthropic",
    "BatchModel",
    "Bedrock",
    "LangChainModel",
    "LocalModel",
    "Model",
    "OpenAIChat",
    "OpenAIResponses",
    "Profile",
    "post_json",
    "resolve_model",
]
