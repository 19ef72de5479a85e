"""Sending calls in batches and collecting them, without ever sending a request that was paid for.

A batch is written to the record before the provider hears of it. If the provider's answer is then
lost, to a kill or to the network, the batch is looked for in the provider's list, and its requests
are sent again only when it is not there.

A step may be cancelled at any time. Whatever changes both the record and this object goes through
`run_to_end`, so that the next step finds the two in agreement.
"""

from __future__ import annotations

import logging
import os
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from math import inf

import anyio
from anyio.to_thread import run_sync

from ..._support.concurrency import run_to_end
from ..._support.notifier import Notifier
from ...errors import BadRequestError, ContextOverflowError, ModelError, RateLimitError, ServerError
from .api import BatchAPI, NotRun, Outcome, RemoteBatch, custom_id
from .calls import Call, Unsent
from .record import Entry, Record, Submission
from .search import Search

logger = logging.getLogger("enfold.provider_batches")

_RESENDS = 2  # for a request whose batch expired, or was refused because of another request
_PATIENCE = 24 * 3600  # seconds for which a request is offered to a provider that does not take it


@dataclass(eq=False)
class _Batch:
    submission: Submission
    calls: dict[int, Call] = field(default_factory=dict)  # by their number in the batch
    due: float = -inf
    search: Search | None = None
    was_seen_running: bool = False


class Sender:
    def __init__(self, api: BatchAPI, record: Record, gather: float, poll_interval: float) -> None:
        self._api, self._record, self._interval = api, record, poll_interval
        self._new: list[Call] = []
        self._unsent = Unsent(api.max_requests, api.max_bytes, gather)
        self._batches: dict[str, _Batch] = {}
        self._places: dict[Call, tuple[_Batch, int]] = {}
        self._is_open = False
        self._news = Notifier()
        # Sync tools may fill the shared pool of threads, and even wait there for a batch.
        self._in_thread = partial(run_sync, limiter=anyio.CapacityLimiter(1))

    def add(self, call: Call) -> None:
        self._new.append(call)
        self._news.notify()

    def remove(self, call: Call) -> None:
        self._unsent.discard(call)
        if place := self._places.pop(call, None):
            batch, number = place
            del batch.calls[number]
            if not batch.calls:
                self._news.notify()

    def close(self) -> None:
        self._record.release()

    async def step(self) -> None:
        """Wait until something is due, and do it."""
        if not self._new:
            with anyio.CancelScope(deadline=self._next_due()):
                await self._news.wait()
        if self._new:
            await run_to_end(self._look_up)
        for batch in self._awaited():
            if batch.due <= anyio.current_time():
                await self._check(batch)
        if self._sending_due() <= anyio.current_time():
            await self._send(self._unsent.next_batch())

    def _awaited(self) -> list[_Batch]:
        return [batch for batch in self._batches.values() if batch.calls]

    def _sending_due(self) -> float:
        return inf if self._unsent.awaits_room and self._awaited() else self._unsent.due()

    def _next_due(self) -> float:
        return min([self._sending_due(), *(batch.due for batch in self._awaited())])

    async def _look_up(self) -> None:
        """Give each new call a recorded reply, or a place in a batch that was sent, or neither."""
        if not self._is_open:
            await self._in_thread(self._record.hold)
            submissions = await self._in_thread(self._record.submissions)
            self._batches = {one.name: _Batch(one) for one in submissions}
            self._is_open = True
        calls, self._new = self._new, []
        found = await self._in_thread(self._record.find, {call.key for call in calls})
        free = {key: self._free(entries) for key, entries in found.items()}
        answered = []
        for call in (call for call in calls if call.is_waiting):
            if (entry := _claim(free[call.key], call.session)) is None:
                self._unsent.add(call)
                continue
            call.prefix = entry.prefix
            if entry.has_reply:
                answered.append((call, entry))
            else:
                self._attach(call, self._batches[entry.batch], entry.number)
        if answered:
            wanted = [(entry, call.session) for call, entry in answered]
            replies = await self._in_thread(self._record.take, wanted)
            for (call, _), reply in zip(answered, replies, strict=True):
                call.finish(reply)

    def _free(self, entries: list[Entry]) -> deque[Entry]:
        """Those that no call is waiting for, with the ones that nobody has had in front."""
        free = [e for e in entries if e.has_reply or e.number not in self._batches[e.batch].calls]
        return deque(sorted(free, key=lambda entry: entry.given_to is not None))

    def _attach(self, call: Call, batch: _Batch, number: int) -> None:
        self._unsent.discard(call)
        if call.is_waiting:
            batch.calls[number] = call
            self._places[call] = batch, number

    async def _send(self, calls: list[Call]) -> None:
        api, name = self._api, os.urandom(12).hex()
        try:
            prepared = await api.prepare(name, [call.body for call in calls])
            batch = _Batch(Submission(name, len(calls), await api.newest_time()))
        except ModelError as error:
            self._refused(calls, error)
            return
        await run_to_end(self._begin, batch, calls)
        try:
            created = await api.create(prepared)
        except ModelError as error:
            if 400 <= (error.status or 0) < 500 and not isinstance(error, ServerError):
                await run_to_end(self._take_back, batch, error)
            else:
                logger.warning("Looking whether the batch arrived after all. %s", error)
            return
        await run_to_end(self._identify, batch, created)
        logger.info("Sent batch %s, with %d request(s).", created.id, len(calls))
        batch.due, batch.was_seen_running = anyio.current_time() + self._interval, True
        if self._unsent.grow():
            self._unsent.pause(self._interval)  # The provider may yet find the batch too large.

    async def _begin(self, batch: _Batch, calls: list[Call]) -> None:
        requests = [(call.key, call.prefix) for call in calls]
        await self._in_thread(self._record.add, batch.submission, requests)
        self._batches[batch.submission.name] = batch
        for number, call in enumerate(calls):
            self._attach(call, batch, number)

    async def _identify(self, batch: _Batch, remote: RemoteBatch) -> None:
        await self._in_thread(self._record.set_id, batch.submission.name, remote.id)
        batch.submission.id = remote.id

    async def _take_back(self, batch: _Batch, error: ModelError) -> None:
        """Forget a batch that the provider does not have."""
        self._refused([*(await self._end(batch, {})).values()], error)

    async def _end(self, batch: _Batch, replies: Mapping[int, bytes]) -> dict[int, Call]:
        sessions = {number: call.session for number, call in batch.calls.items()}
        await self._in_thread(self._record.settle, batch.submission.name, replies, sessions)
        del self._batches[batch.submission.name]
        for call in batch.calls.values():
            del self._places[call]
        return batch.calls

    def _refused(self, calls: list[Call], error: ModelError) -> None:
        """Offer the calls again if that can help, and else fail them."""
        now = anyio.current_time()
        is_full = isinstance(error, RateLimitError)
        is_large = isinstance(error, ContextOverflowError) and len(calls) > 1
        if is_full or is_large:
            self._unsent.shrink(len(calls))
            self._unsent.awaits_room = is_full and error.retry_after is None
        # An address that has never answered may be a wrong one, so its calls fail at once.
        may_pass = is_full or is_large or (error.retryable and self._api.has_answered)
        if may_pass:
            logger.warning("%d request(s) will be sent later. %s", len(calls), error)
            self._unsent.pause(max(self._interval, min(error.retry_after or 0, _PATIENCE)))
        for call in calls:
            call.refused_at = min(call.refused_at, now)
            if not may_pass or now - call.refused_at > _PATIENCE:
                call.finish(error)
            self._unsent.discard(call)  # It goes to the back, in case it is the one at fault.
            self._unsent.add(call)

    async def _check(self, batch: _Batch) -> None:
        """Ask how a batch is doing, and collect it if it has ended."""
        one = batch.submission
        try:
            remote = await (self._find(batch) if one.id is None else self._api.get(one.id))
            if remote is not None:
                batch.was_seen_running |= not remote.is_cancelled
                if remote.has_ended:
                    outcomes = await self._api.outcomes(remote, one.name, one.size)
                    await run_to_end(self._collect, batch, outcomes)
        except ModelError as error:
            if error.retryable:
                logger.warning("Cannot check on a batch now, and will try again. %s", error)
            else:
                self._give_up(batch, error)
        batch.due = anyio.current_time() + self._interval

    async def _find(self, batch: _Batch) -> RemoteBatch | None:
        batch.search = batch.search or Search(self._api, batch.submission, self._interval)
        known = {other.submission.id for other in self._batches.values()}
        if (remote := await batch.search.look(known)) is not None:
            await run_to_end(self._identify, batch, remote)
            logger.info("Found batch %s, whose id had not been recorded.", remote.id)
        elif batch.search.is_over:
            lost = ServerError("The batch did not reach the provider.")
            await run_to_end(self._take_back, batch, lost)
        return remote

    def _give_up(self, batch: _Batch, error: ModelError) -> None:
        """Fail the calls. The batch stays in the record, since it may have been paid for."""
        if error.status == 404:
            error.args = (
                f"{error} The batch was sent with another account's key, or its results are no "
                f"longer kept. Use that key, or delete {self._record.path} to pay again.",
            )
        for call in [*batch.calls.values()]:
            self.remove(call)
            call.finish(error)

    async def _collect(self, batch: _Batch, by_id: Mapping[str, Outcome]) -> None:
        one = batch.submission
        missing = ModelError(f"Batch {one.id} has ended, and has no result for this request.")
        outcomes = [by_id.get(custom_id(one.name, number), missing) for number in range(one.size)]
        replies = {number: body for number, body in enumerate(outcomes) if isinstance(body, bytes)}
        calls = await self._end(batch, replies)
        if isinstance(first := outcomes[0], NotRun) and first.reason == "queue_full":
            self._refused([*calls.values()], RateLimitError(first.detail))
            return
        logger.info("Batch %s has ended, with %d of %d answered.", one.id, len(replies), one.size)
        self._unsent.awaits_room = False
        for number, call in calls.items():
            outcome = outcomes[number]
            if not isinstance(outcome, NotRun):
                call.finish(outcome)
            elif error := _reason_to_stop(batch, call, outcome):
                call.finish(error)
            else:
                call.resends, call.refused_at = call.resends + 1, inf
                self._unsent.add(call)


def _claim(free: deque[Entry], session: str) -> Entry | None:
    for place, entry in enumerate(free):
        if entry.given_to != session:
            del free[place]
            return entry
    return None


def _reason_to_stop(batch: _Batch, call: Call, outcome: NotRun) -> ModelError | None:
    """Why a request that was not run is not sent again."""
    id = batch.submission.id
    if outcome.reason == "cancelled":
        # Whoever cancels a running job wants it to stop. Whoever then starts it wants it done.
        stop = ModelError(f"Batch {id} was cancelled before this request ran.")
        return stop if batch.was_seen_running else None
    if call.resends < _RESENDS:
        return None
    if outcome.reason == "expired":
        return ServerError(f"{_RESENDS + 1} batches expired before this request ran, lastly {id}.")
    return BadRequestError(f"Batch {id} was refused: {outcome.detail}")
