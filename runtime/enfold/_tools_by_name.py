"""The tools of a plan, which all its runs and their requests share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn

from .errors import MiddlewareError

if TYPE_CHECKING:
    from .tools import Tool


def _read_only(self: object, *args: Any, **kwargs: Any) -> NoReturn:
    raise MiddlewareError("A request is immutable. Use request.replace(tools=[...]).")


class _ToolList(list["Tool"]):
    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _read_only
    append = clear = extend = insert = pop = remove = reverse = sort = _read_only

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class ToolsByName(dict[str, "Tool"]):
    __slots__ = ("listed",)

    def __init__(self, tools: Iterable[Tool] = ()) -> None:
        self.listed = _ToolList(tools)
        super().__init__({tool.name: tool for tool in self.listed})
