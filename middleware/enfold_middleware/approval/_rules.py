"""Reading `interrupt_on`: which calls need a review, and what the reviewer may do."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import reduce
from operator import or_
from typing import Any

from enfold import ToolRequest

from .._tool_names import Named, name_of, names_of
from ._decisions import DECISIONS

Condition = Callable[[ToolRequest], bool | Awaitable[bool]]
InterruptOn = Mapping[Any, bool | Condition | Mapping[str, Any]] | Iterable[Named]


class Rule:
    def __init__(
        self,
        allowed_decisions: Iterable[str | type] = DECISIONS,
        description: str | Callable[[ToolRequest], str | Awaitable[str]] = "",
        when: Condition | None = None,
    ) -> None:
        names = {kind: name for name, kind in DECISIONS.items()}
        given = [one if isinstance(one, str) else names.get(one, "") for one in allowed_decisions]
        if not given or not DECISIONS.keys() >= set(given):
            raise ValueError(
                f"allowed_decisions is {allowed_decisions!r}. "
                f"Give a list of one or more of: {', '.join(DECISIONS)}."
            )
        if not (when is None or callable(when)):
            raise TypeError(f"when is {when!r}. Give a function of the request.")
        if not (isinstance(description, str) or callable(description)):
            raise TypeError(f"description is {description!r}. Give text, or a function.")
        self.allowed = [*dict.fromkeys(given)]
        self.answer_type: Any = reduce(or_, (DECISIONS[name] for name in self.allowed))
        self.description = description
        self.when = when


def read_rules(interrupt_on: InterruptOn) -> dict[str, Rule | None]:
    if not isinstance(interrupt_on, Mapping):
        interrupt_on = dict.fromkeys(names_of(interrupt_on), True)
    return {name_of(tool): _rule(name_of(tool), given) for tool, given in interrupt_on.items()}


def _rule(name: str, given: Any) -> Rule | None:
    if isinstance(given, bool):
        return Rule() if given else None
    if callable(given):
        return Rule(when=given)
    if isinstance(given, Mapping) and given.keys() <= {"allowed_decisions", "description", "when"}:
        return Rule(**given)
    raise ValueError(
        f"The rule for {name} is {given!r}. Give True, False, a function of the request, or a "
        "dict with any of allowed_decisions, description and when."
    )
