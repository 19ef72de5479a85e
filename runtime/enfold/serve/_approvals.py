"""Keeping a client from editing a tool call's arguments or forging its result.

An approval is known by its payload, so this holds for one that a subagent has forwarded, and for
one from a user's own middleware.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import structs

from ..events import Interrupt
from ._policy import Policy

_EDITS = ("edit", "respond")


def check_decisions(
    answers: Mapping[str, Any], waiting: Iterable[Interrupt], policy: Policy
) -> None:
    others = {one.id for one in waiting if not _is_approval(one)}
    for id, answer in answers.items():
        if id not in others and isinstance(answer, dict) and answer.get("type") in _EDITS:
            policy.require("edits", 'the decisions "edit" and "respond"')


def offered(waiting: Iterable[Interrupt], policy: Policy) -> list[Interrupt]:
    """The questions as a client is shown them: with only the decisions that it may send."""
    if "edits" in policy.allow:
        return [*waiting]
    return [_without_edits(one) if _is_approval(one) else one for one in waiting]


def _is_approval(interrupt: Interrupt) -> bool:
    return isinstance(interrupt.payload, dict) and interrupt.payload.get("type") == "approval"


def _without_edits(interrupt: Interrupt) -> Interrupt:
    payload, schema = interrupt.payload, interrupt.schema
    if isinstance(decisions := payload.get("allowed_decisions"), list):
        payload = payload | {"allowed_decisions": [one for one in decisions if one not in _EDITS]}
    if schema is not None and "anyOf" in schema:
        options = [option for option in schema["anyOf"] if not _describes_edit(option)]
        schema = schema | {"anyOf": options} if options else {"not": {}}
    elif _describes_edit(schema):
        schema = {"not": {}}
    return structs.replace(interrupt, payload=payload, schema=schema)


def _describes_edit(schema: Any) -> bool:
    match schema:
        case {"properties": {"type": {"enum": [decision]} | {"const": decision}}}:
            return decision in _EDITS
    return False
