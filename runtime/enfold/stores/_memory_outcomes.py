"""What mail in memory leaves behind: outcomes, keys and events, within bounds."""

from __future__ import annotations

import time
from collections import OrderedDict

from ..errors import StoreError
from ._mail import EventBatch, MailRow

MAX_OUTCOMES = 10_000
MAX_BYTES = 64 * 2**20
MAX_KEYS = 200_000


class Ended:
    """Past its bounds the oldest outcomes go early. A key never does: that would double mail."""

    def __init__(self) -> None:
        self._mail: dict[str, tuple[float, MailRow]] = {}  # with the time at which each expires
        self._by_thread: dict[str, set[str]] = {}
        self._sizes: OrderedDict[str, int] = OrderedDict()  # of those that have their outcome
        self._events: dict[str, list[tuple[str, int, bytes]]] = {}
        self._size = 0
        self._expire_at = 0.0

    def get(self, id: str) -> MailRow | None:
        found = self._mail.get(id)
        return found and found[1]

    def parked(self) -> list[MailRow]:
        return [mail for _, mail in self._mail.values() if mail.state == "parked"]

    def check_room(self, mail: MailRow) -> None:
        if mail.digest and len(self._mail) >= MAX_KEYS + MAX_OUTCOMES:
            raise StoreError(
                f"Mail in memory has room for the keys of {MAX_KEYS:,} messages a day, so this one "
                "was not accepted. Use a SQLiteStore or a PostgresStore."
            )

    def add(self, mail: MailRow) -> None:
        self._mail[mail.id] = time.time() + mail.keep, mail
        self._by_thread.setdefault(mail.thread_id, set()).add(mail.id)
        events = sum(len(data) for _, _, data in self._events.get(mail.id, ()))
        size = self._sizes[mail.id] = len(mail.outcome) + events
        self._size += size
        while len(self._sizes) > MAX_OUTCOMES or (self._size > MAX_BYTES and len(self._sizes) > 1):
            oldest = self._mail[next(iter(self._sizes))][1]
            self._drop_outcome(oldest)
            if not oldest.digest and oldest.state != "parked":
                self.discard(oldest.id)

    def discard(self, id: str) -> None:
        self._events.pop(id, None)
        if (found := self._mail.pop(id, None)) is not None:
            self._drop_outcome(mail := found[1])
            self._by_thread[mail.thread_id].remove(id)
            if not self._by_thread[mail.thread_id]:
                del self._by_thread[mail.thread_id]

    def expire(self) -> None:
        if (now := time.time()) >= self._expire_at:
            self._expire_at = now + 60
            for id in [id for id, (expires, _) in self._mail.items() if expires < now]:
                self.discard(id)

    def erase(self, thread_id: str, *, only_outcomes: bool) -> None:
        for id in [*self._by_thread.get(thread_id, ())]:
            if only_outcomes:
                self._drop_outcome(self._mail[id][1])
            else:
                self.discard(id)

    def _drop_outcome(self, mail: MailRow) -> None:
        mail.outcome = b""
        self._events.pop(mail.id, None)
        self._size -= self._sizes.pop(mail.id, 0)

    def put_events(self, batch: EventBatch) -> None:
        batches = self._events.setdefault(batch.turn, [])
        number = batches[-1][1] + 1 if batches else 1
        if batch.replaces:
            batches.clear()
        batches.append((batch.turn, number, batch.data))

    def events(self, turn: str, after: int) -> list[tuple[str, int, bytes]]:
        return [batch for batch in self._events.get(turn, ()) if batch[1] > after]
