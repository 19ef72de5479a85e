"""The tools of a plan, which all its runs and their requests share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from .._api.tool import Tool
from .._values.state import ReadOnlyList
from ..errors import MiddlewareError


class _ToolList(ReadOnlyList[Tool]):
    __slots__ = ()

    def _refuse(self) -> NoReturn:
        raise MiddlewareError("A request is immutable. Use request.replace(tools=[...]).")


class ToolsByName(dict[str, Tool]):
    __slots__ = ("latest", "listed")

    def __init__(self, tools: Iterable[Tool] = ()) -> None:
        self.listed = _ToolList(tools)
        self.latest: Callable[[], ToolsByName] | None = None  # set if a toolset's tools may change
        super().__init__({tool.name: tool for tool in self.listed})


def as_tool(item: Any) -> Tool:
    if isinstance(item, Tool):
        return item
    if any(base.__module__.startswith("langchain_core.") for base in type(item).__mro__):
        from ..langchain import from_langchain_tool

        return from_langchain_tool(item)
    return Tool(item)
