"""The stored form of a message to an actor, and of its outcome. `format` has the rules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from ..errors import StoreFormatError
from ..messages import NO_USAGE, Message, StopReason, Usage
from ..stores._mail import Mailboxes, MailRow

A_DAY = 25 * 3600.0  # with an hour to spare
EXPIRY = "x"  # starts the id of the timer of a pause


class Body(Struct, omit_defaults=True):
    """What to run. Without messages, it resumes its thread."""

    messages: list[Message] = []  # as the input guards left them
    state: dict[str, Raw] = {}
    discard_pause: bool = False
    answers: Any = None  # as the guards' redactors store them
    caller: str | None = None
    asked: bool = False  # whether its sender waits for the outcome
    by: str | None = None  # who gave the answers
    replaces: bool = False  # whether it takes the place of the message with its id
    expires: bool = False  # whether it is the timer of a pause

    screened: tuple[str, ...] = ()  # the `transform_input` hooks that need not run again
    hidden: Any = None  # the values behind placeholders in the messages, stored like answers

    # What a host must have to run it.
    context: bool = False
    middleware: tuple[str, ...] = ()
    signature: str = ""


class Notes(Struct, omit_defaults=True):
    """How far a message's turn has got."""

    run: str = ""  # the id of the run that recorded it
    since: str = ""  # the id of the last message in the thread before that
    restarts: int = 0
    crashes: int = 0  # in a row, while `progress` stayed the same
    progress: int = 0
    alone: bool = False  # whether it has begun its last attempt


class StoredError(Struct, omit_defaults=True):
    kinds: list[str]  # the names of its class and of that one's bases
    text: str = ""
    fields: dict[str, Any] = {}


class Outcome(Struct, omit_defaults=True):
    """How a turn ended. The history is in the journal, up to the message `last` of `turn`."""

    error: StoredError | None = None
    status: Literal["done", "incomplete", "paused"] = "done"
    answer: Any = None  # the output and the questions, stored like answers
    usage: Usage = NO_USAGE
    stop_reason: StopReason | None = None
    turn: int = 0
    since: str = ""
    last: str = ""
    caller: str | None = None


class Mail(Struct, frozen=True):
    """A message that an actor has yet to finish. `due` is in seconds since the epoch.

    It has no `messages` if it resumes its thread, as the timer of a question that expires does.
    """

    id: str
    thread_id: str
    agent: str
    status: Literal["waiting", "running", "ended", "parked"]
    due: float | None
    messages: list[Message]
    state: Mapping[str, Any]
    caller: str | None


encode = msgspec.json.Encoder().encode


def decode_outcome(data: bytes) -> Outcome:
    return msgspec.json.decode(data, type=Outcome)


def body_of(row: MailRow) -> Body:
    try:
        return msgspec.json.decode(row.body, type=Body) if row.body else Body()
    except msgspec.DecodeError as error:
        raise StoreFormatError(
            f"Message {row.id} to thread {row.thread_id!r} is damaged: {error}. Send it again."
        ) from None


def notes_of(row: MailRow) -> Notes:
    return msgspec.json.decode(row.notes, type=Notes) if row.notes else Notes()


def with_notes(row: MailRow, notes: Notes, **changes: Any) -> MailRow:
    return msgspec.structs.replace(row, notes=encode(notes).decode(), **changes)


async def find_by_id(mailboxes: Mailboxes, id: str) -> list[MailRow]:
    """The message, if any, with an id that a user has given."""
    if not isinstance(id, str):
        raise TypeError(f"A message's id is a string, not {type(id).__name__}: use receipt.id.")
    return await mailboxes.get([id]) if id.isalnum() else []


async def ids_to_cancel(
    mailboxes: Mailboxes, agent: str | None, thread_id: str, turn: str | None
) -> list[str]:
    """That one message, or else the thread's mail, with the turns that have taken any of it."""
    if turn is None:
        rows = await mailboxes.find("due", agent, thread_id, 2**31)
        # The timer of a pause stays even if it is due, or its question would never expire.
        rows = [row for row in rows if row.turn or not row.id.startswith(EXPIRY)]
    else:
        found = await find_by_id(mailboxes, turn)
        rows = [row for row in found if row.state != "ended" and row.thread_id == thread_id]
    return [*{id: None for row in rows for id in (row.id, row.turn) if id}]


def mail_of(row: MailRow) -> Mail:
    body = body_of(row)
    state = {key: msgspec.json.decode(data) for key, data in body.state.items()}
    due = row.due or None
    return Mail(row.id, row.thread_id, row.agent, row.state, due, body.messages, state, body.caller)
