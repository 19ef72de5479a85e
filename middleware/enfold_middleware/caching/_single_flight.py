"""Single flight: identical calls that overlap share one request."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable

import anyio
import anyio.abc

from enfold import EnfoldError, ModelError, RejectedError, run_to_end

from ..rate_limits import RateLimitWaitError
from ._entries import Answer

Fetch = Callable[[], Awaitable[tuple[Answer, bytes | None]]]


class SharedCall:
    """A request that one caller leads and others follow.

    It is listed in `table` for as long as new callers may join it.
    """

    answer: Answer | None = None  # for the caller that started it
    data: bytes | None = None  # for the others, if the answer may be shared
    error: BaseException | None = None

    def __init__(self, table: dict[Hashable, SharedCall], key: Hashable) -> None:
        self._table, self._key = table, key
        self._scope = anyio.CancelScope()
        self._has_outcome, self._ended = anyio.Event(), anyio.Event()
        self._waiting = 1
        table[key] = self

    async def lead(self, fetch: Fetch, tasks: anyio.abc.TaskGroup) -> Answer:
        """Fetch in a task of `tasks`, which goes on for the others if this caller is cancelled."""
        # The shield keeps the request going for the followers if the leader is cancelled. `_leave`
        # cancels it once nobody is waiting.
        self._scope.shield = True
        try:
            tasks.start_soon(self._fetch_in_task, fetch)
        except RuntimeError:  # the run has outlived its `async with agent` block
            return await self.lead_in_place(fetch)
        try:
            await self._ended.wait()
        finally:
            self._close()  # a stalled request must not collect new callers for ever
            await self._leave()
        if self.error is not None:
            raise self.error
        if self.answer is None:
            raise RuntimeError("The request was cancelled. Did its `async with agent` block end?")
        return self.answer

    async def lead_in_place(self, fetch: Fetch) -> Answer:
        """Fetch in this task. If it is cancelled, one of the others starts again."""
        try:
            answer, self.data = await fetch()
            self.answer = answer
            return answer
        except Exception as error:
            self.error = error
            raise
        finally:
            self._end()

    async def follow(self) -> None:
        self._waiting += 1
        try:
            await self._has_outcome.wait()
        finally:
            await self._leave()
        if (
            self.data is None
            and isinstance(self.error, Exception)
            and not _is_callers_own(self.error)
        ):
            raise self.error

    def share(self, data: bytes) -> None:
        """Give the followers an answer that another request got first, as a hedged one may."""
        self.data = data
        self._has_outcome.set()

    async def _fetch_in_task(self, fetch: Fetch) -> None:
        try:
            with self._scope:
                self.answer, self.data = await fetch()
        except (anyio.get_cancelled_exc_class(), KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:
            # This includes a pause. The leader raises it again in its own task.
            self.error = error
        finally:
            self._end()

    async def _leave(self) -> None:
        self._waiting -= 1
        if not self._waiting and not self._ended.is_set():
            self._scope.cancel()
            await run_to_end(self._ended.wait)  # the request must not outlive its last caller

    def _end(self) -> None:
        self._close()
        self._has_outcome.set()
        self._ended.set()

    def _close(self) -> None:
        if self._table.get(self._key) is self:
            del self._table[self._key]


def _is_callers_own(error: Exception) -> bool:
    """Whether the error concerns only the leader, as a spent budget or a tenant's limit does."""
    if isinstance(error, ModelError):
        return isinstance(error, RateLimitWaitError | RejectedError)
    return isinstance(error, EnfoldError)
