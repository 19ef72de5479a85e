"""One call under a limit, which a subagent of a sync tool may make from another event loop."""

from __future__ import annotations

import threading
from collections.abc import Callable, Coroutine, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import anyio
import anyio.lowlevel

from enfold import Countdown, ModelError, RateLimitError, Run, run_to_end

from .._clock import Request, advised_delay
from ._errors import RateLimitWaitError
from ._permit import Permit

if TYPE_CHECKING:
    from ._rate_limit import RateLimit

_UNADVISED_HOLD = 1.0
_HELD_PERMITS: ContextVar[tuple[Permit, ...]] = ContextVar("enfold.permits", default=())
OWNER_LOOPS: ContextVar[Mapping[int, OwnerLoop] | None] = ContextVar("enfold.loops", default=None)


class OwnerLoop:
    """The event loop of a run that is calling a tool."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._thread = threading.get_ident()
        self._token = anyio.lowlevel.current_token()

    def is_on_another_thread(self) -> bool:
        return self._thread != threading.get_ident()

    async def call(self, function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Await the function on that loop. This waits to the end, so that no slot is lost."""
        # Use a plain thread: a call from one of anyio's worker threads would carry this loop's
        # cancel scope over to the other loop.
        with ThreadPoolExecutor(1) as thread:
            done = thread.submit(lambda: anyio.from_thread.run(function, token=self._token))
            wait = partial(anyio.to_thread.run_sync, done.result, limiter=anyio.CapacityLimiter(1))
            await run_to_end(wait)


class Call:
    """Holds a permit for as long as it is entered, and gives back what the call did not use."""

    def __init__(self, limit: RateLimit, request: Request, target: Hashable, tokens: float) -> None:
        self.request, self.target = request, target
        self.tokens = tokens  # A call that breaks off is taken to have used all that it reserved.
        self.key = None if limit._key is None else limit._key(request)
        self.outer, self._admit = _HELD_PERMITS.get(), limit._admit
        self.permit: Permit | None = None
        loop = (OWNER_LOOPS.get() or {}).get(id(limit))
        self.loop = loop if loop and loop.is_on_another_thread() and request.run.parent else None

    async def __aenter__(self) -> Self:
        if self.loop is None:
            await self._admit(self)
        else:
            try:
                with Countdown.stopped(self.request):
                    await self.loop.call(partial(self._admit, self))
            except BaseException:  # A cancellation may come after the other loop gave the permit.
                if self.permit is not None:
                    await self.loop.call(partial(self.permit.queue.leave, self.permit, self.tokens))
                raise
        assert self.permit is not None
        self._inside = _HELD_PERMITS.set((*self.outer, self.permit))
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        assert self.permit is not None
        _HELD_PERMITS.reset(self._inside)
        hold = None
        if isinstance(error, ModelError):
            if isinstance(error, RateLimitError) or 400 <= (error.status or 0) < 500:
                self.tokens = 0
            if isinstance(error, RateLimitError) and not isinstance(error, RateLimitWaitError):
                hold = _UNADVISED_HOLD if error.retry_after is None else advised_delay(error)
        leave = partial(self.permit.queue.leave, self.permit, self.tokens, hold, error is None)
        await (leave() if self.loop is None else self.loop.call(leave))
