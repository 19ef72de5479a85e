"""A reviewer's answers. Their docstrings go into the schema that the reviewer is shown."""

from __future__ import annotations

from typing import Any

from msgspec import Struct


class _Decision(Struct, frozen=True, tag_field="type", forbid_unknown_fields=True):
    pass


class Approve(_Decision, frozen=True, tag="approve"):
    """Run the call as it is."""


class Edit(_Decision, frozen=True, tag="edit"):
    """Run the call with these arguments in place of all the proposed ones."""

    args: dict[str, Any]


class Reject(_Decision, frozen=True, tag="reject"):
    """Do not run the call. The model is told so, with the message if there is one."""

    message: str = ""


class Respond(_Decision, frozen=True, tag="respond"):
    """Do not run the call. The message is its result."""

    message: str


Decision = Approve | Edit | Reject | Respond
DECISIONS: dict[str, type[Decision]] = {
    "approve": Approve,
    "edit": Edit,
    "reject": Reject,
    "respond": Respond,
}
