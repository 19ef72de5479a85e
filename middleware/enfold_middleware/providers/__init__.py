"""Features that the provider carries out. Each adapter renders what its provider has."""

from ._caching import PromptCaching
from ._tool_search import ProviderToolSearch

__all__ = ["PromptCaching", "ProviderToolSearch"]
