"""Leaving tools out of the prompt until the model searches for them."""

from __future__ import annotations

from enfold import ModelFlow, ModelRequest

from .._tool_names import ForTools, Tools


class ProviderToolSearch(ForTools):
    """Defer tools to the provider's hosted search, so that they take no room until needed.

    `searchable_tools` has the tools or their names; without it, every tool is deferred. A model
    with no hosted search, a fallback for instance, is simply offered them all.
    """

    def __init__(self, searchable_tools: Tools | None = None, *, check_names: bool = True) -> None:
        super().__init__(searchable_tools, check_names)

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        names = {tool.name for tool in request.tools} if "*" in self._names else self._names
        already = request.hints.get("deferred_tools", ())
        yield request.replace(hints={**request.hints, "deferred_tools": {*already, *names}})
