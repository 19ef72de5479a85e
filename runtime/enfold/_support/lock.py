"""A lock for what is seldom wanted by two tasks at once."""

from __future__ import annotations

import anyio


class Lock:
    """First come, first served. It makes its queue only when a second task comes.

    Taking it while it is free is no checkpoint.
    """

    def __init__(self) -> None:
        self.users = 0  # the holder, and those who wait
        self._queue: anyio.Semaphore | None = None  # Its one permit is the lock, passed on.

    async def acquire(self) -> None:
        self.users += 1
        if self.users > 1:
            self._queue = self._queue or anyio.Semaphore(0)
            try:
                await self._queue.acquire()
            except BaseException:
                self.users -= 1
                if not self.users:  # The holder has left, and passed the lock to nobody.
                    self._queue = None
                raise

    def release(self) -> None:
        self.users -= 1
        if self._queue is None:
            return
        if self.users:
            self._queue.release()
        else:
            self._queue = None
