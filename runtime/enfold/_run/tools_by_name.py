"""The tools of a plan, which all its runs and their requests share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NoReturn

from .._values.state import ReadOnlyList
from ..errors import MiddlewareError

if TYPE_CHECKING:
    from .._api.tool import Tool


class _ToolList(ReadOnlyList["Tool"]):
    __slots__ = ()

    def _refuse(self) -> NoReturn:
        raise MiddlewareError("A request is immutable. Use request.replace(tools=[...]).")


class ToolsByName(dict[str, "Tool"]):
    __slots__ = ("listed",)

    def __init__(self, tools: Iterable[Tool] = ()) -> None:
        self.listed = _ToolList(tools)
        super().__init__({tool.name: tool for tool in self.listed})
