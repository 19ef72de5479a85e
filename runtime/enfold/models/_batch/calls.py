"""The calls that wait for a batch, and when the next batch may leave."""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass, field
from itertools import islice
from math import inf

import anyio

from ..._support.notifier import Notifier

OVERHEAD = 128  # The bytes that a batch adds around a request are fewer than this.
_LONGEST_GATHER = 12  # Calls that never stop coming are sent after this many times `gather`.


@dataclass(eq=False, slots=True)
class Call:
    """Equal requests have the same `key`. In one `session`, no two of them get the same reply.

    `prefix` is that of the request that was really sent, which the reply's decoder needs.
    """

    key: bytes
    body: bytes
    prefix: int
    session: str
    result: bytes | Exception | None = None
    is_waiting: bool = True
    resends: int = 0
    refused_at: float = inf
    changed: Notifier = field(default_factory=Notifier)

    def finish(self, result: bytes | Exception) -> None:
        # Many calls may fail for one reason, and each needs its own traceback and notes.
        self.result, self.is_waiting = copy(result), False
        self.changed.notify()


class Unsent:
    """Calls leave together once no new one has come for `gather` seconds.

    An account's queue has a limit that no API tells. So after a batch is refused for its size,
    batches are smaller and leave one at a time, and each that is taken lets the next be larger.
    """

    def __init__(self, max_requests: int, max_bytes: int, gather: float) -> None:
        self._calls: dict[Call, float] = {}  # with the time at which each came
        self._max_requests, self._max_bytes, self._gather = max_requests, max_bytes, gather
        self._size = max_requests
        self._not_before = -inf
        self.awaits_room = False
        """Whether the provider's queue is full, so that a running batch must end first."""

    def add(self, call: Call) -> None:
        if call.is_waiting:
            self._calls[call] = anyio.current_time()

    def discard(self, call: Call) -> None:
        self._calls.pop(call, None)

    def due(self) -> float:
        """When the next batch is to leave."""
        if not self._calls:
            return inf
        first, last = next(iter(self._calls.values())), next(reversed(self._calls.values()))
        gathered = min(last + self._gather, first + _LONGEST_GATHER * self._gather)
        return max(gathered, self._not_before)

    def next_batch(self) -> list[Call]:
        """The oldest calls that fit in one batch. They stay here until they are discarded."""
        calls, room = [], self._max_bytes
        for call in islice(self._calls, self._size):
            room -= len(call.body) + OVERHEAD
            if room < 0:
                break
            calls.append(call)
        return calls

    def pause(self, seconds: float) -> None:
        self._not_before = max(self._not_before, anyio.current_time() + seconds)

    def shrink(self, refused: int) -> None:
        self._size = max(1, min(self._size, refused // 2))

    def grow(self) -> bool:
        """Let the next batch be larger, and say whether there was room to."""
        before, self._size = self._size, min(self._max_requests, 2 * self._size)
        return self._size > before
