"""What one process knows of a message beyond its stored form."""

from __future__ import annotations

from collections import Counter
from contextvars import Context, ContextVar
from typing import Any

from .._api.requests import RunResult
from .._journal.mail import body_of
from .._run.spec import RunSpec
from .._support.notifier import Notifier
from ..stores._mail import MailRow
from ._event_log import EventLog, Place


class Slot:
    """One of the `max_running` places. A turn that asks another actor shares its own."""

    holders = 0


class Work:
    """A turn, or a call of `on_error`, as the sender of further messages."""

    slot: Slot | None = None
    lent = False  # whether another turn is running in its slot
    sender: Work | None = None  # the turn of another actor that waits for this one

    def __init__(self, host_id: str, thread_id: str) -> None:
        self.host_id, self.thread_id = host_id, thread_id
        self.asked: list[tuple[Any, str]] = []  # the supervisors and threads that it waits for


HANDLING: ContextVar[Work | None] = ContextVar("enfold.work", default=None)


def work_of(host_id: str) -> Work | None:
    """The work of that host which the caller does, directly or by being asked."""
    work = HANDLING.get()
    while work is not None and work.host_id != host_id:
        work = work.sender
    return work


class Envelope:
    """The sender's own objects for a message: its context, its middleware, its variables."""

    variables: Context | None = None  # those of a sender that waits, outside any run
    sender: Work | None = None  # the turn that waits for this one
    stopped = ""  # why it must not run any more
    is_attached = False  # whether its sender waits, and cancels it by leaving
    is_bound = False  # whether no other process can run it
    is_posted = False

    def __init__(self, row: MailRow, spec: RunSpec, *, asked: bool) -> None:
        self.row, self.spec, self.asked = row, spec, asked

    def stands_for(self, stored: MailRow) -> bool:
        """A repeated key gives the same id, but perhaps other content or fewer controls."""
        if self.row.body == stored.body:
            return True
        own, sent = body_of(self.row), body_of(stored)
        lacks = Counter(sent.middleware) - Counter(own.middleware) or sent.context > own.context
        return self.has_content_of(stored) and not lacks

    def has_content_of(self, stored: MailRow) -> bool:
        """The digest of a message that a guard has changed is cut short."""
        own, other = self.row.digest, stored.digest
        return own.startswith(other) or other.startswith(own)


class Waiter:
    """Those who wait here for the outcome of one message, or read the events of its turn."""

    users = readers = 0
    is_posted = True
    is_done = False
    result: RunResult[Any] | None = None
    error: Exception | None = None
    row: MailRow | None = None  # in place of those two, if another process has ended it

    log: EventLog | None = None
    pacer: Place | None = None  # the place of a reader for whom the turn waits
    elsewhere = ""  # the id of the turn that runs it in another process
    last_batch = 0
    watch_at = 0.0

    def __init__(self, id: str, thread_id: str) -> None:
        self.id, self.thread_id = id, thread_id
        self.changed = Notifier()

    def follow(self, log: EventLog) -> None:
        self._wake()
        self.log = log

    def stop_pacing(self) -> None:
        self.pacer = None
        if self.log is not None:
            self.log.pacer = None
            self.log.drained.notify()

    def finish(self, result: RunResult[Any] | None, error: Exception | None) -> None:
        if not self.is_done:
            self.is_done, self.result, self.error = True, result, error
            self._wake()

    def _wake(self) -> None:
        self.changed.notify()
        if self.log is not None:
            self.log.changed.notify()
