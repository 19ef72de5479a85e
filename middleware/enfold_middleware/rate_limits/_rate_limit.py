"""`RateLimit`: wait for a permit, `yield`, and settle up."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any, Self

import anyio

from enfold import (
    BadRequestError,
    Countdown,
    ModelError,
    ModelFlow,
    ModelRequest,
    RateLimitError,
    ToolFlow,
    ToolRequest,
)

from .._clock import LONGEST_ADVICE, Request, advised_delay
from .._endpoint import endpoint, innermost
from .._options import check_count, check_numbers
from .._tool_names import ForTools, Tools
from ._errors import RateLimitWaitError
from ._holds import Holds
from ._lane import Lane
from ._local import LocalMeter
from ._permit import Limits, Meter, Permit
from ._redis import RedisBackend, connect
from ._shared import SharedMeter
from ._tokens import Surplus, input_tokens, output_limit
from ._window import Window

if TYPE_CHECKING:
    from aiolimiter import AsyncLimiter

_BURST_SECONDS = 0.25  # under a provider's own, so that requests may bunch up on their way
_UNADVISED_HOLD = 1.0
_INSIDE: ContextVar[tuple[Permit, ...]] = ContextVar("enfold.permits", default=())


@dataclass
class _Bill:
    tokens: float


class RateLimit(ForTools):
    """Make model calls wait their turn, so that all runs together stay within the limits.

    Every attempt counts, wherever this stands in the list. After a 429, all calls to that model
    wait as advised; with `adaptive`, the concurrency also finds its own level.

    `burst` requests may start at once (a quarter of a second's worth, unless given), and
    `token_burst` tokens (nearly a minute's worth). `key(request)` gives each tenant its own limits.
    With `tools` ("*" for all) the limits are on those tools' calls instead. A call that would
    wait over `max_wait` seconds raises `RateLimitWaitError`. `limiter` paces requests with your
    own `AsyncLimiter`, and `backend` shares the limits among processes.
    """

    def __init__(
        self,
        *,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
        max_concurrent: int | None = None,
        adaptive: bool = False,
        burst: float | None = None,
        token_burst: float | None = None,
        key: Callable[[Any], Hashable] | None = None,
        tools: Tools | None = None,
        max_wait: float | None = None,
        limiter: AsyncLimiter | None = None,
        backend: RedisBackend | None = None,
        check_names: bool = True,
    ) -> None:
        super().__init__(tools, check_names)
        self._limits = _read_limits(
            requests_per_minute, burst, tokens_per_minute, token_burst, max_concurrent
        )
        check_numbers(max_wait=max_wait)
        if tools is not None and tokens_per_minute:
            raise ValueError("Tools use no tokens. Give tokens_per_minute to another RateLimit.")
        if limiter is not None and (requests_per_minute or key or backend):
            raise ValueError(
                "A limiter paces all requests of one process by itself, so it cannot go with "
                "requests_per_minute, key or backend. Leave those out, or the limiter."
            )
        if not isinstance(backend, RedisBackend | None):
            raise TypeError("backend must be a RedisBackend(url, name=...).")
        if key is not None and (not callable(key) or iscoroutinefunction(key)):
            raise TypeError("key is a plain function, as in key=lambda r: r.run.context.tenant.")
        self._for_tools, self._adaptive, self._key = tools is not None, adaptive, key
        self._max_wait, self._limiter, self._backend = max_wait, limiter, backend
        self._lanes: dict[Hashable, Lane] = {}
        self._sweep_at = 64
        self._holds = Holds()
        self._surplus = Surplus()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the limits, and none of the counts."""
        return vars(self) | {"_lanes": {}, "_holds": Holds(), "_surplus": Surplus()}

    def divided(self, parts: int) -> Self:
        """A copy for one of `parts` processes, which together are to stay within these limits.

        Each gets at least one request and one slot. With a `backend`, the limits stay whole.
        """
        check_count("parts", parts, 1)
        if self._limiter is not None:
            raise ValueError(
                "An AsyncLimiter cannot be divided among processes. Give requests_per_minute."
            )
        part, whole = copy(self), self._limits
        if self._backend is None:
            part._limits = Limits(
                request_rate=whole.request_rate / parts,
                burst=max(1.0, whole.burst / parts),
                token_rate=whole.token_rate / parts,
                token_burst=whole.token_burst / parts,
                largest_request=whole.largest_request / parts,
                max_concurrent=whole.max_concurrent and max(1, whole.max_concurrent // parts),
            )
        return part

    def uses(self, hook: str) -> bool:
        if hook == "lifespan":
            return self._backend is not None
        return hook != ("wrap_model_attempt" if self._for_tools else "wrap_tool_attempt")

    async def lifespan(self) -> AsyncIterator[object]:
        assert self._backend is not None
        async with connect(self._backend) as connection:
            yield connection

    async def wrap_model_attempt(self, request: ModelRequest) -> ModelFlow:
        model = innermost(request.model)
        name = f"{model.id} {getattr(model, 'base_url', '')}"
        estimate = input_tokens(request) if self._limits.token_rate else 0
        tokens = self._reservation(request, estimate) if self._limits.token_rate else 0
        async with self._permit(request, endpoint(model), name, tokens) as bill:
            reply = yield request
            if used := reply.usage.total_tokens:
                bill.tokens = used
                self._surplus.learn(used - estimate)

    async def wrap_tool_attempt(self, request: ToolRequest) -> ToolFlow:
        name = request.tool_call.name
        if request.tool is None or not self._covers(name):
            yield request
            return
        async with self._permit(request, name, name, 0):
            yield request

    def _reservation(self, request: ModelRequest, estimate: int) -> float:
        most, output = self._limits.largest_request, output_limit(request)
        if estimate + output > most:
            raise BadRequestError(
                f"{request.model.id}: This request needs about {estimate + output} tokens, and "
                f"{self.name} never has more than {most:.0f} to give. Shorten it, lower "
                "max_tokens, or raise tokens_per_minute or token_burst.",
                model=request.model.id,
            )
        return min(self._limits.token_burst, estimate + (output or self._surplus.tokens))

    @asynccontextmanager
    async def _permit(
        self, request: Request, target: Hashable, name: str, tokens: float
    ) -> AsyncIterator[_Bill]:
        key = None if self._key is None else self._key(request)
        lane = self._lane(key)
        meter: Meter = lane.meter
        if self._backend is not None:
            meter = SharedMeter(request.run.resource(self), self._limits, key, self._holds)
        outer = _INSIDE.get()
        parent = next((one for one in reversed(outer) if one.lane is lane and one.slot), None)
        permit = Permit(lane, target, name, tokens, parent)
        with Countdown.stopped(request):
            await self._wait(permit, meter)
        bill, hold = _Bill(tokens), 0.0  # a call that breaks off is taken to have used them all
        inside = _INSIDE.set((*outer, permit))
        try:
            yield bill
            lane.succeeded(permit)
        except ModelError as error:
            if isinstance(error, RateLimitError) or 400 <= (error.status or 0) < 500:
                bill.tokens = 0
            if isinstance(error, RateLimitError) and not isinstance(error, RateLimitWaitError):
                hold = _UNADVISED_HOLD if error.retry_after is None else advised_delay(error)
                lane.throttled(permit, hold)
            raise
        finally:
            _INSIDE.reset(inside)
            await lane.leave(permit, bill.tokens, hold)

    async def _wait(self, permit: Permit, meter: Meter) -> None:
        if self._max_wait is None:
            return await permit.lane.enter(permit, meter, LONGEST_ADVICE)
        with anyio.move_on_after(self._max_wait):
            return await permit.lane.enter(permit, meter, self._max_wait)
        raise RateLimitWaitError(
            f"Not called: {self.name} had no room within max_wait, {self._max_wait:g} s."
        )

    def _lane(self, key: Hashable) -> Lane:
        if (lane := self._lanes.get(key)) is None:
            if len(self._lanes) >= self._sweep_at:  # keys come and go, and must not pile up
                self._lanes = {
                    other: lane
                    for other, lane in self._lanes.items()
                    if not (lane.is_idle() and lane.meter.is_rested())
                }
                self._sweep_at = max(64, 2 * len(self._lanes))
            cap = self._limits.max_concurrent or math.inf
            window = Window(cap) if self._adaptive else None
            meter = LocalMeter(self._limits, self._limiter)
            lane = self._lanes[key] = Lane(meter, self._holds, cap, window)
        return lane


def _read_limits(
    requests: float | None,
    burst: float | None,
    tokens: float | None,
    token_burst: float | None,
    max_concurrent: int | None,
) -> Limits:
    check_numbers(
        requests_per_minute=requests, burst=burst, tokens_per_minute=tokens, token_burst=token_burst
    )
    if max_concurrent is not None:
        check_count("max_concurrent", max_concurrent, 1)
    if (burst and not requests) or (token_burst and not tokens):
        raise ValueError("burst needs requests_per_minute, and token_burst tokens_per_minute.")
    if burst and burst < 1:
        raise ValueError(f"burst is {burst!r}, which no request fits in. Give 1 or more.")
    rate = (requests or 0) / 60
    return Limits(
        request_rate=rate,
        burst=burst or max(1.0, rate * _BURST_SECONDS),
        token_rate=(tokens or 0) / 60,
        # A second short of the minute: the provider's count starts later, when a request arrives.
        token_burst=token_burst or (tokens or 0) * 59 / 60,
        largest_request=token_burst or tokens or 0,
        max_concurrent=max_concurrent or 0,
    )
