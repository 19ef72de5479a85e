"""The reader's end of a turn's events."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Self

from .._api.requests import OutputT, RunResult
from .._run.streamer import Streamer
from .._run.view import RunView
from .._support.concurrency import reraise
from ..events import Event, Paused, Withdrawn
from ._aside import aside, replay, show_thread
from ._envelopes import Waiter
from ._event_log import EventLog, Place
from ._outcomes import result_of
from ._replica import Replica
from ._waiting import outcome_of, stored_outcome

Opener = Callable[[Place], AbstractAsyncContextManager[tuple[Replica, Waiter | None]]]


class TurnEvents(Generic[OutputT]):
    """The events of one turn. Iterate inside `async with`; the turn's error is raised last."""

    _waiter: Waiter | None = None
    _result: RunResult[OutputT] | None = None
    _block: AbstractAsyncContextManager[Any] | None = None
    _is_over = False

    def __init__(self, opener: Opener, place: Place | None = None) -> None:
        # Without a `place`, these are the events of the sender, who must hear of an error.
        self._open, self._place, self._is_senders = opener, place or Place(""), place is None
        self._missed: deque[Event] = deque()
        self._after_missed = "", 0  # the attempt and the number that those lead up to

    @property
    def turn(self) -> str | None:
        """The id of the message, as in its receipt. None if the thread had no turn to follow."""
        return self._place.turn or None

    @property
    def cursor(self) -> str | None:
        """The place after the last event, for `attach(after=)` in any process."""
        return str(self._place) if self._place.turn else None

    @property
    def result(self) -> RunResult[OutputT]:
        if self._result is None:
            raise RuntimeError("No turn has finished. Iterate to the end of the events first.")
        return self._result

    async def __aenter__(self) -> Self:
        if self._block is not None:
            raise RuntimeError("These events have been entered before. Call `attach` for more.")
        self._block = self._open(self._place)
        self._replica, self._waiter = await self._block.__aenter__()
        if self._waiter is not None:
            self._place.turn = self._waiter.id
            self._waiter.readers += 1
        return self

    async def __aexit__(self, *exc_info: Any) -> None:
        assert self._block is not None
        unread = None
        if self._waiter is not None:
            self._waiter.readers -= 1
            unread = self._waiter.error if self._is_senders and not self._is_over else None
        self._is_over = True
        await self._block.__aexit__(*exc_info)
        if unread is not None and exc_info[0] is None:
            reraise(unread)

    def __aiter__(self) -> Self:
        if self._block is None:
            raise RuntimeError(
                "Enter the events first: `async with actors.attach(...) as events:`."
            )
        return self

    async def __anext__(self) -> Event:
        waiter, place = self._waiter, self._place
        while not self._missed:
            if waiter is None or self._is_over:
                raise StopAsyncIteration
            log = waiter.log
            if log is not None and (log.attempt != place.attempt or place.number < log.start):
                self._catch_up(log)
            elif log is not None and (index := place.number - log.start) < len(log.recent):
                event = log.recent[index]
                place.number += 1
                place.note(event)
                return event
            elif waiter.is_done:
                await self._finish(waiter)
            elif log is not None:
                if log.pacer is not None:
                    log.drained.notify()
                await log.changed.wait()
            else:
                await waiter.changed.wait()
        place.note(event := self._missed.popleft())
        if not self._missed:
            place.attempt, place.number = self._after_missed
        return event

    def _catch_up(self, log: EventLog) -> None:
        place = self._place
        was_taken_over = place.attempt not in ("", log.attempt)
        if place.has_deltas or was_taken_over:
            self._missed.append(Withdrawn())
        self._missed += place.missed(log.summary)
        self._after_missed = log.attempt, log.start
        place.attempt, place.number = ("", 0) if self._missed else self._after_missed

    async def _finish(self, waiter: Waiter) -> None:
        """If this reader has not had all events as they happened, the journal gives the rest."""
        replica, log = self._replica, waiter.log
        self._is_over = True
        if waiter.row is None or (log is not None and log.is_complete):
            try:
                self._result = await outcome_of(replica, waiter)
            except StopAsyncIteration as error:  # It would pass for the end of the events.
                raise RuntimeError("A tool or a hook raised StopAsyncIteration.") from error
            return
        outcome, spec, saved = await stored_outcome(replica, waiter)
        self._result = await result_of(replica.agent, spec, outcome, saved)
        recorded = EventLog()

        async def work(run: RunView) -> None:
            show_thread(run, saved)
            await replay(run, Streamer(recorded), saved, outcome.since)

        await aside(replica.agent, spec, work)
        recorded.summarize(len(recorded.recent))
        if outcome.status == "paused":
            recorded.summary.append(Paused(tuple(self._result.interrupts)))
        self._place.attempt = ""
        self._catch_up(recorded)
