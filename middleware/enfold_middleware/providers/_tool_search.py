"""Leaving tools out of the prompt until the model searches for them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from enfold import Middleware, MiddlewareError, ModelFlow, ModelRequest, Tool


class ProviderToolSearch(Middleware):
    """Defer tools to the provider's hosted search, so that they take no room until needed.

    `searchable_tools` has the tools or their names; without it, every tool is deferred. A model
    with no hosted search, a fallback for instance, is simply offered them all.
    """

    def __init__(self, searchable_tools: Iterable[Tool | str] | str | None = None) -> None:
        self.deferred: frozenset[str] | None = None
        if searchable_tools is not None:
            listed = [searchable_tools] if isinstance(searchable_tools, str) else searchable_tools
            self.deferred = frozenset(map(_name, listed))

    def check_tools(self, tools: Mapping[str, Tool]) -> None:
        if unknown := sorted((self.deferred or set()) - tools.keys()):
            raise MiddlewareError(
                f"ProviderToolSearch would defer {', '.join(unknown)}, which the agent lacks. "
                f"Pass every tool in the agent's `tools`; it has {', '.join(tools) or 'none'}."
            )

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        names = {tool.name for tool in request.tools} if self.deferred is None else self.deferred
        already = request.hints.get("deferred_tools", ())
        yield request.replace(hints={**request.hints, "deferred_tools": {*already, *names}})


def _name(tool: Any) -> str:
    if isinstance(tool, str):
        return tool
    return str(getattr(tool, "name", None) or tool.__name__)  # a plain function is a tool too
