"""Mail in this process's memory, beside a `MemoryStore` or a store of the user's."""

from __future__ import annotations

import heapq
import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from copy import copy

from ._base import Lease, Status, Store, stale
from ._mail import (
    CLAIMED_AT_ONCE,
    EventBatch,
    Host,
    Listing,
    Mailboxes,
    MailChanges,
    MailRow,
    News,
    Notice,
    Query,
    Ready,
    Refusal,
    is_surely_welcome,
    refusal_of,
    withdrawn,
)
from ._memory_outcomes import Ended


class _Box:
    """The open mail of one thread."""

    __slots__ = ("due", "lease", "pressing", "timers", "version")

    def __init__(self) -> None:
        self.due: dict[str, MailRow] = {}  # in the order in which it runs
        self.pressing: dict[str, MailRow] = {}  # those of them that are urgent, or have been taken
        self.timers: dict[str, MailRow] = {}
        self.lease: Lease | None = None  # of the last claim
        self.version = 0

    def note_change(self, mail: MailRow) -> None:
        if mail.id in self.due and (mail.is_urgent or mail.turn):
            self.pressing[mail.id] = mail
        else:
            self.pressing.pop(mail.id, None)


class MemoryMailboxes(Mailboxes):
    durable = False
    heartbeat = 5.0

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._open: dict[str, MailRow] = {}
        self._boxes: dict[str, _Box] = {}
        self._ready: OrderedDict[str, _Box] = OrderedDict()  # those with mail that is due
        self._clock: list[tuple[float, int, str]] = []  # a heap of timers
        self._counter = itertools.count(1)
        self._ended = Ended()
        self._hosts: dict[str, Host] = {}
        self._watched: dict[str, float] = {}

    async def post(self, mail: MailRow, size: int) -> MailRow | Refusal:
        posted = self._post(mail, size, passing_only=False)
        if isinstance(posted, str) and mail.passes_pause:
            # Mail that waits behind a pause must not keep out the answer that ends the pause.
            found = await self._store.read(mail.thread_id)
            is_paused = found is not None and found[0].status == "paused"
            return self._post(mail, size, passing_only=is_paused)
        return posted

    def _post(self, mail: MailRow, size: int, *, passing_only: bool) -> MailRow | Refusal:
        with self._lock:
            if (found := self._find(mail.id)) is not None:
                return copy(found)
            self._ended.check_room(mail)
            self._start_timers()
            box = self._boxes.get(mail.thread_id) or _Box()
            if is_surely_welcome(mail, size, len(box.timers if mail.due else box.due)):
                self._add(copy(mail))
                return mail
            running = sum(one.state == "running" for one in box.pressing.values())
            waiting = len(box.timers) if mail.due else len(box.due) - running
            if passing_only:
                waiting = sum(one.passes_pause for one in box.due.values())
            if (refusal := refusal_of(mail, size, waiting, running)) is None:
                self._add(copy(mail))
            return refusal or mail

    def _add(self, mail: MailRow) -> None:
        box = self._boxes.get(mail.thread_id) or self._boxes.setdefault(mail.thread_id, _Box())
        self._open[mail.id], box.version = mail, next(self._counter)
        if mail.due > time.time():
            box.timers[mail.id] = mail
            heapq.heappush(self._clock, (mail.due, box.version, mail.id))
        else:
            box.due[mail.id], self._ready[mail.thread_id] = mail, box
            box.note_change(mail)

    def _start_timers(self) -> None:
        now = time.time()
        while self._clock and self._clock[0][0] <= now:
            due, _, id = heapq.heappop(self._clock)
            if (mail := self._open.get(id)) is not None and mail.due == due:
                self._boxes[mail.thread_id].timers.pop(id, None)
                self._add(mail)

    def _remove(self, mail: MailRow) -> None:
        box = self._boxes[mail.thread_id]
        del self._open[mail.id], (box.due if mail.id in box.due else box.timers)[mail.id]
        box.pressing.pop(mail.id, None)
        self._watched.pop(mail.id, None)
        box.version = next(self._counter)
        if not box.due:
            self._ready.pop(mail.thread_id, None)
            if not box.timers:
                del self._boxes[mail.thread_id]

    def _find(self, id: str) -> MailRow | None:
        return self._open.get(id) or self._ended.get(id)

    async def get(self, ids: Sequence[str]) -> list[MailRow]:
        with self._lock:
            return [copy(mail) for id in ids if (mail := self._find(id))]

    async def find(
        self, what: Listing, agent: str | None, thread_id: str | None, limit: int
    ) -> list[MailRow]:
        with self._lock:
            self._start_timers()
            ids = self._boxes if thread_id is None else {thread_id} & self._boxes.keys()
            if what == "parked":
                found = [one for one in self._ended.parked() if thread_id in (None, one.thread_id)]
            elif what == "due":
                found = [one for id in ids for one in self._boxes[id].due.values()]
            else:
                timers = (one for id in ids for one in self._boxes[id].timers.values())
                found = sorted(timers, key=lambda one: one.due)
            return [copy(one) for one in found if agent in (None, one.agent)][:limit]

    async def stop(
        self, ids: Sequence[str], why: str, outcome: bytes, *, force: bool = False
    ) -> list[MailRow]:
        ended = []
        with self._lock:
            for mail in filter(None, map(self._ended.get, ids)):
                if mail.state == "parked":
                    self._ended.discard(mail.id)
                    mail.state = "waiting"
                    self._add(mail)
            for mail in filter(None, map(self._open.get, ids)):
                if force or mail.state == "waiting":
                    ended.append(copy(mail))
                    mail.state, mail.outcome = "ended", outcome
                    self._end(mail)
                elif mail.turn == mail.id:
                    mail.stop, self._boxes[mail.thread_id].version = why, next(self._counter)
        return ended

    def _end(self, mail: MailRow) -> None:
        self._remove(mail)
        if mail.state != "parked":
            mail.body = b""
        self._ended.add(mail)

    async def revive(self, mail: MailRow) -> None:
        with self._lock:
            if (found := self._find(mail.id)) and found.state in ("parked", mail.state):
                self._ended.discard(mail.id)
                self._add(copy(mail))

    async def claim(self, lease: Lease, agent: str) -> tuple[list[bytes], list[MailRow]] | None:
        if (entries := await self._store.acquire(lease)) is None:
            return None
        with self._lock:
            self._start_timers()
            if (box := self._ready.get(lease.thread_id)) is None:
                return entries, []
            box.lease = lease
            mine = (one for one in box.due.values() if one.agent == agent)
            rows = {one.id: one for one in itertools.islice(mine, CLAIMED_AT_ONCE)} | box.pressing
            return entries, [copy(one) for one in rows.values() if one.agent == agent]

    async def append(
        self,
        lease: Lease,
        entry: bytes,
        status: Status,
        changes: MailChanges,
        *,
        base: bool,
        release: bool,
    ) -> None:
        taken = [mail for mail in changes.save if mail.state == "running"]
        with self._lock:
            if gone := [mail for mail in taken if mail.id not in self._open]:
                raise withdrawn(gone[0])
            # Take them first, so that nobody withdraws one while the store writes its entry.
            before = [copy(self._open[mail.id]) for mail in taken]
            self._change(MailChanges(taken))
        seq = lease.seq
        try:
            await self._store.append(lease, entry, status, base=base, release=release)
        finally:
            with self._lock:
                self._change(changes if lease.seq > seq else MailChanges(before))

    async def update(self, lease: Lease, changes: MailChanges, *, release: bool) -> None:
        if not lease.held:
            raise stale(lease)
        with self._lock:
            self._change(changes)
        if release:
            await self._store.release(lease)

    def _change(self, changes: MailChanges) -> None:
        if changes.events is not None:
            self._ended.put_events(changes.events)
        for new in changes.save:
            if (mail := self._open.get(new.id)) is not None:
                mail.state, mail.turn, mail.keeper = new.state, new.turn, new.keeper
                mail.keep, mail.notes, mail.outcome = new.keep, new.notes, new.outcome
                if not mail.is_open:
                    self._end(mail)
                else:
                    self._boxes[mail.thread_id].note_change(mail)
        for mail in filter(None, map(self._open.get, changes.drop)):
            if mail.state == "waiting":
                self._remove(mail)
        for mail in changes.add:
            self._add(copy(mail))

    async def beat(self, host: Host) -> None:
        with self._lock:
            self._hosts[host.id] = copy(host)
            self._ended.expire()
            if len(self._clock) > 2 * len(self._open):  # most of its timers were cancelled
                self._clock = sorted(one for one in self._clock if one[2] in self._open)

    async def leave(self, host: Host) -> None:
        with self._lock:
            self._hosts.pop(host.id, None)

    async def poll(self, query: Query) -> News:
        news, me, now = News(), query.host, time.time()
        with self._lock:
            self._start_timers()
            others = [one for one in self._hosts.values() if one.agent == me.agent]
            news.hosts = others = [one for one in others if one.id != me.id]
            keepers = {one.id for one in others if not one.leaving}
            for thread_id, box in self._ready.items():
                due = [one for one in box.due.values() if one.agent == me.agent]
                held = box.lease is not None and box.lease.held
                if due and len(news.ready) < query.threads:
                    mine = sum(bool(one.stop) or one.keeper not in keepers for one in due)
                    if (is_free := mine > 0 and not held) or query.held_too:
                        version = box.version, mine
                        news.ready.append(Ready(thread_id, len(due), version, is_free, not mine))
                if query.notices and box.lease and held and box.lease.token.startswith(me.id):
                    for one in due:
                        is_watched = self._watched.get(one.id, 0) > now
                        if one.is_urgent or is_watched:
                            news.notices.append(Notice(one.id, thread_id, one.stop, is_watched))
            news.still_open = {id: self._open[id].turn for id in query.awaited if id in self._open}
            for turn, after in query.followed.items():
                news.batches += self._ended.events(turn, after)
        # A host finds out by a claim that its own mail is held up, but it claims no other's.
        news.ready = [one for one in news.ready if not (one.is_kept and await self._held_up(one))]
        return news

    async def _held_up(self, ready: Ready) -> bool:
        """Whether all of the thread's mail waits behind a pause."""
        due = await self.find("due", None, ready.thread_id, ready.size)
        if any(one.passes_pause or one.turn for one in due):
            return False
        found = await self._store.read(ready.thread_id)
        return found is not None and found[0].status == "paused"

    async def watch(self, turns: Sequence[str], seconds: float) -> None:
        with self._lock:
            self._watched |= {turn: time.time() + seconds for turn in turns if turn in self._open}

    async def write_events(self, batches: Sequence[EventBatch]) -> None:
        with self._lock:
            for batch in batches:
                if batch.turn in self._open:
                    self._ended.put_events(batch)

    def erase(self, thread_id: str, *, only_outcomes: bool) -> None:
        with self._lock:
            if not only_outcomes and (box := self._boxes.get(thread_id)):
                for mail in [*box.due.values(), *box.timers.values()]:
                    self._remove(mail)
                    self._ended.discard(mail.id)
            self._ended.erase(thread_id, only_outcomes=only_outcomes)
