"""Keeping in touch with other processes, by asking the store a few times a second.

One query covers all of a replica's threads. It needs no connection of its own, so it works
through a connection pooler, and nothing is lost if one fails.
"""

from __future__ import annotations

import math
import time
from typing import Any

import anyio
import msgspec

from .._run.questions import as_given
from .._run.view import RunView
from .._support.notifier import Notifier
from ..errors import StoreError
from ..stores._mail import News, Notice, Query
from ._aside import aside, has_redactors
from ._envelopes import Waiter
from ._errors import not_found
from ._event_log import Batch, EventLog
from ._reports import log
from ._supervisor import Supervisor
from ._turn import ActorTurn

# Seconds between polls while a replica that has peers runs a turn, or waits for one.
BUSY_INTERVAL = 0.05
IDLE_INTERVAL = 0.15  # also between searches for threads to run
WATCH_FOR = 5.0
THREADS_AT_ONCE = 256
AWAITED_AT_FULL_RATE = 200


class Poller:
    def __init__(self, supervisor: Supervisor) -> None:
        self.runnable: set[str] = set()  # as last counted, the threads whose mail may run here
        self._supervisor, self._replica = supervisor, supervisor.replica
        self.counted_at = -math.inf
        self._counts = 0
        self._wants_count = self._is_counting = False
        self._polled = Notifier()
        self._error: StoreError | None = None
        self._beat_at = self._search_at = -math.inf
        self._nap = anyio.CancelScope()
        self._watched: set[ActorTurn] = set()

    def poll_soon(self) -> None:
        self._nap.cancel()

    async def count_backlog(self) -> None:
        """Wait until `backlog` has been counted anew, and the threads that are free are in line."""
        wanted = self._counts + 1 + self._is_counting
        while self._counts < wanted and not self._replica.is_closed:
            self._wants_count = True
            self.poll_soon()
            await self._polled.wait()
            if self._error is not None:
                raise self._error

    def close(self) -> None:
        self._polled.notify()

    async def beat(self) -> None:
        await self._replica.mailboxes.beat(self._replica.host)
        self._beat_at = anyio.current_time() + self._replica.mailboxes.heartbeat

    async def run(self) -> None:
        while True:
            self._nap = anyio.CancelScope()
            try:
                await self._poll()
                self._error = None
            except StoreError as error:
                if self._error is None:
                    log.warning("The actors cannot reach their store, and keep trying. %s", error)
                self._error = error
            self._is_counting = False
            self._polled.notify()
            if self._error is not None:
                await anyio.sleep(IDLE_INTERVAL)
            with self._nap:
                await anyio.sleep(self._interval())
            await anyio.lowlevel.checkpoint()

    def _interval(self) -> float:
        waiters = len(self._replica.waiters)
        is_busy = self._replica.peers and (self._supervisor.running or waiters)
        return BUSY_INTERVAL if is_busy and waiters <= AWAITED_AT_FULL_RATE else IDLE_INTERVAL

    async def _poll(self) -> None:
        replica, supervisor, now = self._replica, self._supervisor, anyio.current_time()
        sweeps = now >= self._beat_at
        if sweeps:
            await self.beat()
            supervisor.forget_set_aside(only_old=True)
        waiters = [w for w in replica.waiters.values() if w.is_posted and w.id not in replica.logs]
        readers = [waiter for waiter in waiters if waiter.readers and waiter.elsewhere]
        await self._watch(readers)
        query = Query(replica.host, notices=supervisor.running > 0)
        query.awaited = [waiter.id for waiter in waiters] + (self._kept_ids() if sweeps else [])
        for waiter in readers:
            after = query.followed.get(waiter.elsewhere, waiter.last_batch)
            query.followed[waiter.elsewhere] = min(after, waiter.last_batch)
        self._is_counting, self._wants_count = self._wants_count, False
        if self._is_counting or now >= self._search_at:
            self._search_at = now + IDLE_INTERVAL * 0.9
            query.hosts, query.held_too = True, self._is_counting
            query.threads = THREADS_AT_ONCE + supervisor.set_aside
            query.threads += replica.settings.max_pending if self._is_counting else 0
        news = await replica.mailboxes.poll(query)
        await self._hear_of_hosts(news)
        self._hear_of_threads(news, query)
        await self._hear_of_notices(news.notices)
        await self._write_events()
        await self._read_events(readers, news)
        await self._hear_of_ends(waiters, query, news)

    def _kept_ids(self) -> list[str]:
        """Those of the envelopes that another process may have dealt with."""
        envelopes, now = self._replica.envelopes.items(), time.time()
        return [id for id, one in envelopes if one.is_posted and one.row.due <= now]

    async def _hear_of_hosts(self, news: News) -> None:
        if news.has_dead_hosts:
            await self.beat()  # which frees their threads
            self._is_counting, self._search_at = False, -math.inf
        if news.hosts is not None and news.hosts != self._replica.peers:
            self._replica.peers = news.hosts
            self._supervisor.forget_set_aside(only_old=False)
            self._replica.changed.notify()

    def _hear_of_threads(self, news: News, query: Query) -> None:
        supervisor = self._supervisor
        own = None
        if self._replica.hands_over:  # It would only get in the way of those that go on.
            kept = self._replica.envelopes.items()
            own = {one.row.thread_id for id, one in kept if not self._replica.leaves_to_others(id)}
        for ready in news.ready:
            if own is None or ready.thread_id in own:
                supervisor.hear_of(ready)
        if query.threads:
            for thread_id in [*supervisor.lenders.keys() - supervisor.actors.keys()]:
                supervisor.wake(thread_id)  # Its turn may be waiting for a slot that is lent.
        if self._is_counting:
            open = [ready for ready in news.ready if not supervisor.cannot_run(ready)]
            self._replica.backlog = sum(ready.size for ready in open)
            self.runnable = {ready.thread_id for ready in open if not ready.is_kept}
            self._counts, self.counted_at = self._counts + 1, anyio.current_time()
        elif query.threads and len(news.ready) == query.threads and supervisor.has_room:
            self._search_at = -math.inf  # There is more than one search lists.

    async def _hear_of_notices(self, notices: list[Notice]) -> None:
        watched, unknown = set(), []
        for notice in notices:
            delivery = self._supervisor.delivery_of(notice.thread_id)
            if delivery is None or (turn := delivery.turn) is None:
                continue
            if notice.id == turn.lead.id:
                if notice.stop:
                    turn.stop(notice.stop)
                if notice.is_watched:
                    watched.add(turn)
            elif not turn.knows(notice.id):
                unknown.append(notice.id)
        for turn in self._watched | watched:
            turn.is_watched = turn in watched
        self._watched = watched
        for row in await self._replica.mailboxes.get(unknown) if unknown else ():
            if row.state == "waiting":
                self._supervisor.wake(row.thread_id, row)

    async def _write_events(self) -> None:
        turns = [turn for turn in self._watched if not turn.log.is_complete]
        if batches := [batch for turn in turns if (batch := await turn.new_events())]:
            try:
                await self._replica.mailboxes.write_events(batches)
            except StoreError:
                for turn in turns:
                    turn.rewrite_events()
                raise

    async def _watch(self, readers: list[Waiter]) -> None:
        now = anyio.current_time()
        if due := [waiter for waiter in readers if now >= waiter.watch_at]:
            await self._replica.mailboxes.watch([*{one.elsewhere for one in due}], WATCH_FOR)
            for waiter in due:
                waiter.watch_at = now + WATCH_FOR / 3

    async def _read_events(self, readers: list[Waiter], news: News) -> None:
        by_turn: dict[str, list[Waiter]] = {}
        for waiter in readers:
            by_turn.setdefault(waiter.elsewhere, []).append(waiter)
        for turn, number, data in news.batches:
            for waiter in by_turn[turn]:
                if number > waiter.last_batch and waiter.id not in self._replica.logs:
                    waiter.last_batch = number
                    if batch := await self._opened(waiter, data):
                        waiter.follow((waiter.log or EventLog()).extended(batch))

    async def _opened(self, waiter: Waiter, stored: bytes) -> Batch | None:
        """Without its events, a reader still gets the whole turn from the journal at its end."""
        replica = self._replica
        caller, data = msgspec.json.decode(stored)

        async def unseal(run: RunView) -> Any:
            return as_given(data, run)

        try:
            if has_redactors(replica.plan):
                spec = await replica.reading_spec(waiter.id, waiter.thread_id, caller)
                data = await aside(replica.agent, spec, unseal)
            return msgspec.convert(data, Batch)
        except Exception:
            log.warning("Events of thread %r cannot be read.", waiter.thread_id, exc_info=True)
            return None

    async def _hear_of_ends(self, waiters: list[Waiter], query: Query, news: News) -> None:
        replica = self._replica
        for waiter in waiters:
            if (turn := news.still_open.get(waiter.id)) and turn != waiter.elsewhere:
                waiter.elsewhere = turn
                if waiter.readers:
                    self.poll_soon()
        # A delivery that is under way here has the outcome at hand, with its own objects.
        gone = [
            waiter
            for waiter in waiters
            if waiter.id not in news.still_open and waiter.id not in replica.logs
        ]
        found = await replica.mailboxes.get([one.id for one in gone]) if gone else ()
        rows = {row.id: row for row in found}
        for waiter in gone:
            row = rows.get(waiter.id)
            if replica.waiters.get(waiter.id) is waiter and not (row and row.is_open):
                del replica.waiters[waiter.id]
                waiter.row = row
                waiter.finish(None, None if row else not_found(waiter.id))
        for id in query.awaited:
            if id not in news.still_open and id not in replica.waiters:
                replica.envelopes.pop(id, None)
