"""The numbered events of one attempt at a turn, and a reader's place among them.

The log keeps its newest events as they are. Older ones are folded into a summary, with deltas
joined and progress dropped. An attempt that takes a turn over starts with a summary of what the
journal has. A reader whose place is in a summary gets what it has missed by counting replies.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import dropwhile, groupby

from anyio.lowlevel import checkpoint
from msgspec import Struct

from .._support.channel import BUFFER
from .._support.notifier import Notifier
from .._values.ids import random_hex
from ..events import (
    Event,
    Progress,
    ReasoningDelta,
    Reply,
    SubagentEvent,
    TextDelta,
    ToolCallDelta,
    ToolEnd,
    ToolStart,
    Withdrawn,
)

MAX_RECENT = 4096
_DELTAS = (TextDelta, ReasoningDelta, ToolCallDelta)
_CURSOR = re.compile(r"(\w{1,64})\.(\w{0,16})\.(\d{1,12})\.(\d{1,9})\.(\d{1,9})\.([01])", re.ASCII)


class Place(Struct):
    """What a reader has seen of a turn."""

    turn: str
    attempt: str = ""
    number: int = 0
    replies: int = 0
    open_calls: int = 0  # of the last reply
    has_deltas: bool = False  # since the last reply

    def __str__(self) -> str:
        numbers = f"{self.number}.{self.replies}.{self.open_calls}.{self.has_deltas:d}"
        return f"{self.turn}.{self.attempt}.{numbers}"

    @classmethod
    def parse(cls, cursor: str) -> Place:
        if not isinstance(cursor, str) or not (match := _CURSOR.fullmatch(cursor)):
            raise ValueError("That is no cursor. Pass the `cursor` of earlier events, as it is.")
        turn, attempt, number, replies, open_calls, has_deltas = match.groups()
        return cls(turn, attempt, int(number), int(replies), int(open_calls), has_deltas == "1")

    def note(self, event: Event) -> None:
        if isinstance(event, _DELTAS):
            self.has_deltas = True
        elif isinstance(event, Reply):
            self.replies, self.open_calls = self.replies + 1, len(event.message.tool_calls)
            self.has_deltas = False
        elif isinstance(event, Withdrawn):
            self.has_deltas = False
        elif isinstance(event, ToolEnd):
            self.open_calls = max(self.open_calls - 1, 0)

    def missed(self, summary: Sequence[Event]) -> list[Event]:
        """The part of a summary that follows the replies seen. Open calls are told again."""
        replies = [n for n, event in enumerate(summary) if isinstance(event, Reply)]
        self.replies = min(self.replies, len(replies))
        if not self.replies:
            return [*summary]
        start = replies[self.replies - 1]
        last, rest = summary[start], summary[start + 1 :]
        if self.open_calls and isinstance(last, Reply):
            self.open_calls = len(last.message.tool_calls)
            return [*rest]
        return [*dropwhile(lambda event: isinstance(event, ToolStart | ToolEnd), rest)]


class Batch(Struct, omit_defaults=True):
    """The events after number `start`. With a `summary`, it is the whole log."""

    attempt: str
    start: int
    events: list[Event]
    summary: list[Event] | None = None
    is_complete: bool = False


class EventLog:
    is_complete = False  # whether the turn has ended, and this has all of its events
    pacer: Place | None = None  # the place of the one reader, if any, for whom the turn waits

    def __init__(self, attempt: str = "") -> None:
        self.attempt = attempt or random_hex(4)
        self.summary: list[Event] = []
        self.start = 0  # the number of the last event in the summary
        self.recent: list[Event] = []
        self.changed, self.drained = Notifier(), Notifier()

    @property
    def end(self) -> int:
        return self.start + len(self.recent)

    def offer(self, item: Event) -> bool:
        if len(self.recent) % BUFFER == BUFFER - 1:
            return False  # A model that never waits must still let readers and a cancel in.
        self.recent.append(item)
        self.changed.notify()
        return True

    async def put(self, item: Event) -> None:
        if self.offer(item):
            return
        await checkpoint()
        while self.pacer is not None and self.pacer.number < self.end:
            await self.drained.wait()
        if len(self.recent) >= MAX_RECENT:
            self.summarize(MAX_RECENT // 2)
        self.recent.append(item)
        self.changed.notify()

    def summarize(self, count: int) -> None:
        old, self.recent = self.recent[:count], self.recent[count:]
        self.start += len(old)
        for kind, run in groupby(old, _kind):
            events = [*run]
            if isinstance(first := events[0], _DELTAS):
                text = "".join(event.text for event in events if isinstance(event, _DELTAS))
                if isinstance(first, ToolCallDelta):
                    self.summary.append(ToolCallDelta(first.index, first.id, first.name, text))
                else:
                    self.summary.append(type(first)(text))
            elif kind is Withdrawn:
                while self.summary and isinstance(self.summary[-1], _DELTAS):
                    self.summary.pop()
            elif kind not in (Progress, SubagentEvent):
                self.summary += events

    def batch_after(self, number: int | None) -> Batch:
        if number is None or number < self.start:
            return Batch(
                self.attempt, self.start, [*self.recent], [*self.summary], self.is_complete
            )
        events = self.recent[number - self.start :]
        return Batch(self.attempt, number, events, None, self.is_complete)

    def extended(self, batch: Batch) -> EventLog:
        """This copy of a log in another process, or a new one, with what has arrived from there."""
        log = self
        if batch.summary is not None:
            log = EventLog(batch.attempt)
            log.summary, log.start = batch.summary, batch.start
        if (batch.attempt, batch.start) == (log.attempt, log.end):  # or else one has been lost
            log.recent += batch.events
            log.is_complete = batch.is_complete
            if len(log.recent) > 2 * MAX_RECENT:
                log.summarize(MAX_RECENT)
        return log


def _kind(event: Event) -> object:
    return event.index if isinstance(event, ToolCallDelta) else type(event)
