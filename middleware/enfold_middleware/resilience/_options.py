"""Reading the options that several middleware have."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from enfold import Middleware, Tool, ToolRequest

from .._tool_names import Named, names_of, refuse_unknown

Tools = Named | Iterable[Named]


def check_numbers(*, zero: bool = False, **options: float | None) -> None:
    """Each must be None, or finite and above zero; `zero` allows that too."""
    for name, value in options.items():
        if value is None:
            continue
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if not (is_number and 0 <= value < math.inf and (zero or value)):
            bound = "from zero up" if zero else "above zero"
            raise ValueError(f"{name} is {value!r}. Give a finite number {bound}.")


def check_count(name: str, value: int, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise ValueError(f"{name} is {value!r}. Give a whole number from {least} up.")


class ForTools(Middleware):
    """A middleware that applies to some tools. None, or the name "*", stands for all."""

    def __init__(self, tools: Tools | None, check_names: bool) -> None:
        self._names = frozenset(names_of("*" if tools is None else tools))
        self._check_names = check_names

    def check_tools(self, tools: Mapping[str, Tool]) -> None:
        if self._check_names:
            refuse_unknown(self.name, self._names, tools)

    def _covers(self, request: ToolRequest) -> bool:
        return "*" in self._names or request.tool_call.name in self._names
