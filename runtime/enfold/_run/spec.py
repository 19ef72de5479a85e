"""The description from which every run starts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct, structs

from .._api.middleware import Middleware
from .._api.run import Run
from ..messages import Message
from ..stores import Store


class PlainSpec(Struct, frozen=True, omit_defaults=True):
    """What to run, as data that can be stored or sent to another process.

    With `messages` it starts a turn. Without, it resumes its thread, with `answers` if any.
    """

    messages: Sequence[Message] = ()
    thread_id: str | None = None
    state: Mapping[str, Any] | None = None
    discard_pause: bool = False
    answers: Mapping[str, Any] | None = None
    caller: str | None = None
    by: str | None = None  # who gives the answers


class RunSpec(PlainSpec, frozen=True):
    """That, with the objects that exist only in this process."""

    context: Any = None
    middleware: Sequence[Middleware] = ()  # for this run only
    scoped: Sequence[Middleware] = ()
    parent: Run | None = None
    inherited: Sequence[Middleware] = ()
    store: Store | None = None  # in place of the agent's own
    screened: Sequence[str] = ()  # the `transform_input` hooks that the messages have passed
    replaces: bool = False  # whether an actor first rewinds to before the message with the same id
    timer: str = ""  # the id of the pause's timer, if that is what resumes the thread
    expired: Sequence[str] | None = None  # of a subagent, whose parent says what has expired

    def plain(self) -> PlainSpec:
        return PlainSpec(*structs.astuple(self)[: len(PlainSpec.__struct_fields__)])

    def replace(self, **changes: Any) -> RunSpec:
        return structs.replace(self, **changes)
