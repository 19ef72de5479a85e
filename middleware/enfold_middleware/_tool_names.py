"""Options that name tools."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from enfold import Middleware, MiddlewareError, Tool

Named = str | Tool | Callable[..., Any]
Tools = Named | Iterable[Named]


def name_of(tool: Named) -> str:
    name = tool if isinstance(tool, str) else getattr(tool, "name", getattr(tool, "__name__", None))
    if not isinstance(name, str):
        raise TypeError(f"{tool!r} does not name a tool. Give the tool, or its name.")
    return name


def names_of(tools: Tools) -> list[str]:
    if isinstance(tools, str) or not isinstance(tools, Iterable):
        return [name_of(tools)]
    return [name_of(tool) for tool in tools]


def refuse_unknown(owner: str, names: Iterable[str], tools: Mapping[str, Tool]) -> None:
    """A misspelt name would leave the real tool unguarded."""
    if unknown := sorted(set(names) - {"*", *tools}):
        raise MiddlewareError(
            f"{owner} names {', '.join(map(repr, unknown))}, but the agent's tools are: "
            f"{', '.join(tools) or 'none'}. Correct the name, or pass check_names=False if the "
            "tool comes later or belongs to another agent."
        )


class ForTools(Middleware):
    """A middleware that applies to some tools. None, or the name "*", stands for all."""

    def __init__(self, tools: Tools | None, check_names: bool) -> None:
        self._names = frozenset(names_of("*" if tools is None else tools))
        self._check_names = check_names

    def check_tools(self, tools: Mapping[str, Tool]) -> None:
        if self._check_names:
            refuse_unknown(self.name, self._names, tools)

    def _covers(self, name: str) -> bool:
        return "*" in self._names or name in self._names
