"""A thread's journal as an actor holds it: each entry commits together with its mail."""

from __future__ import annotations

from msgspec import structs

from .._journal.format import Entry, Saved
from .._journal.journal import Journal
from .._journal.mail import notes_of, with_notes
from ..errors import ThreadBusyError
from ..stores import Status, Store
from ..stores._mail import HOST_ID_LENGTH, Host, MailChanges, MailRow
from ..stores._mailboxes import mailboxes_of


class HeldElsewhereError(ThreadBusyError):
    """Another process holds the thread. A poll finds it again once it is free."""


class Claim(Journal):
    """It keeps the lease until `finish`, so that the last entry and the outcome are one commit."""

    def __init__(self, host: Host, store: Store, thread_id: str, cached: Journal | None) -> None:
        super().__init__(store, thread_id, cached)
        self.lease.token = host.id + self.lease.token[HOST_ID_LENGTH:]
        self.mail: list[MailRow] = []  # as it was when the thread was claimed
        self.recorded: list[str] = []  # the ids of the mail that its entries have taken
        self._agent, self._mailboxes = host.agent, mailboxes_of(store)
        self._to_take: list[tuple[MailRow, str, str]] = []
        self._last: Entry | None = None

    async def acquire(self) -> list[bytes]:
        if (claimed := await self._mailboxes.claim(self.lease, self._agent)) is None:
            raise HeldElsewhereError
        entries, self.mail = claimed
        return entries

    def take(self, row: MailRow, turn: str, since: str) -> None:
        """Have the run's next entry, which records the message, mark it as running."""
        self._to_take.append((row, turn, since))

    async def record_taken(self) -> None:
        """A run that resumes in the middle of a step has written no entry to take its message."""
        if self._to_take:
            await self.write(Entry(), self.saved.status())

    async def write(
        self,
        entry: Entry,
        status: Status,
        *,
        release: bool = False,
        mail: MailChanges | None = None,
    ) -> None:
        if release and status == "done":
            self._last = entry
        else:
            await self._write(entry, status, mail, release=False)

    def drop_last_entry(self) -> None:
        """Leave the run's end unrecorded, if that is still possible."""
        self._last = None

    async def finish(self, mail: MailChanges, *, cancelled: bool = False) -> None:
        """Commit the changes and let the thread go, with the run's last entry if that waits."""
        last, self._last = self._last, None
        if last is not None:
            await self._write(last, "done", mail, release=True)
        elif cancelled and self.failure is None and self.saved.at.phase != "done":
            self._to_take = []
            await self.write_leftovers()
            await self._write(_cancellation(self.saved), "cancelled", mail, release=True)
        else:
            await self.write_leftovers()
            await self._mailboxes.update(self.lease, mail, release=True)

    async def _write(
        self, entry: Entry, status: Status, mail: MailChanges | None, *, release: bool
    ) -> None:
        to_take, seq = self._to_take, self.lease.seq
        if to_take:
            mail, run = mail or MailChanges(), (entry.at or self.saved.at).run
            taken = [_taken(*one, run) for one in to_take]
            mail = structs.replace(mail, save=[*taken, *mail.save])
        try:
            await super().write(entry, status, release=release, mail=mail)
        finally:
            if to_take and self.lease.seq > seq and self.saved.at.run == run:
                self._to_take = []
                self.recorded += [row.id for row, _, _ in to_take]

    async def close(self) -> None:
        self.mail, self._to_take = [], []  # The journal may stay in the cache of recent threads.
        del self._mailboxes
        await super().close()


def _cancellation(saved: Saved) -> Entry:
    """Open questions would hold up the thread's mail, with no expiry. A resume asks them again."""
    entry, unanswered = Entry(cancelled=True), {one.id for one in saved.interrupts()}
    for position, record in saved.calls.items():
        if any(one.id in unanswered for one in record.waiting):
            entry.calls[position] = structs.replace(record, waiting=())
    if any(one.id in unanswered for one in saved.at.waiting):
        entry.at = structs.replace(saved.at, waiting=())
    return entry


def _taken(row: MailRow, turn: str, since: str, run: str) -> MailRow:
    notes = notes_of(row)
    notes.run, notes.since = run, since
    return with_notes(row, notes, state="running", turn=turn)
