"""What one event loop knows of a store, apart from the journals that it holds."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakKeyDictionary

from .._support.lock import Lock
from ..errors import StoreTimeoutError
from ..stores import Store
from ..stores._mail import MailRow

if TYPE_CHECKING:
    from .journal import Journal

CACHED_THREADS = 256
CACHED_BYTES = 32 * 2**20


class Line:
    """The runs that want one thread, served in order."""

    def __init__(self) -> None:
        self.lock = Lock()
        self.timeouts = 0
        self.timed_out = ""

    async def __aenter__(self) -> None:
        before = self.timeouts
        await self.lock.acquire()
        if self.timeouts != before:  # Or each run in line would wait out the timeout in its turn.
            self.lock.release()
            raise StoreTimeoutError(
                f"This run was not started, as the store failed the one before it. {self.timed_out}"
            )

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.note(error)
        self.lock.release()

    def note(self, error: BaseException | None) -> None:
        if isinstance(error, StoreTimeoutError):
            self.timeouts, self.timed_out = self.timeouts + 1, str(error)


class TimerKeeper(Protocol):
    """Open actors, which keep for a pause's timer what cannot be stored of the run that paused."""

    def keep_timer(self, row: MailRow, turn: Any) -> None: ...
    def forget_timer(self, id: str) -> None: ...


class Local(threading.local):
    """Who is waiting, and the threads that it ran last."""

    def __init__(self) -> None:
        self.lines: dict[str, Line] = {}
        self.on_release: list[Callable[[str], None]] = []
        self.timer_keepers: list[TimerKeeper] = []
        self._recent: OrderedDict[str, Journal] = OrderedDict()
        self._size = 0

    def take(self, thread_id: str) -> Journal | None:
        journal = self._recent.pop(thread_id, None)
        if journal is not None:
            self._size -= journal.saved.size
        return journal

    def keep(self, journal: Journal) -> None:
        self._recent[journal.lease.thread_id] = journal
        self._size += journal.saved.size
        while len(self._recent) > CACHED_THREADS or (
            self._size > CACHED_BYTES and len(self._recent) > 1
        ):
            self._size -= self._recent.popitem(last=False)[1].saved.size


_LOCALS: WeakKeyDictionary[Store, Local] = WeakKeyDictionary()


def local_of(store: Store) -> Local:
    return _LOCALS.get(store) or _LOCALS.setdefault(store, Local())


def timer_keepers(store: Store) -> list[TimerKeeper]:
    """Those on this loop. They add and remove themselves."""
    return local_of(store).timer_keepers


@contextmanager
def on_release(store: Store, callback: Callable[[str], None]) -> Iterator[None]:
    """Give `callback` the id of each thread that a plain run on this loop lets go."""
    callbacks = local_of(store).on_release
    callbacks.append(callback)
    try:
        yield
    finally:
        callbacks.remove(callback)
