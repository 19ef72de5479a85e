"""`RateLimit`: wait for a permit, `yield`, and report what the call used."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import nullcontext
from copy import copy
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any, Self

import anyio

from enfold import (
    BadRequestError,
    Countdown,
    ModelFlow,
    ModelRequest,
    ToolFlow,
    ToolRequest,
)

from .._clock import LONGEST_ADVICE, Request
from .._endpoint import endpoint
from .._options import check_count, check_numbers, output_limit
from .._tool_names import ForTools, Tools
from ._adaptive import AdaptiveLimit
from ._call import OWNER_LOOPS, Call, OwnerLoop
from ._errors import RateLimitWaitError, TenantRateLimitError
from ._local import LocalMeter
from ._permit import Holds, Limits, Meter, Permit
from ._queue import PermitQueue
from ._redis import Membership, RedisBackend, connect
from ._shared import SharedMeter
from ._tokens import Estimator, expected_free_tokens, free_tokens

if TYPE_CHECKING:
    from aiolimiter import AsyncLimiter

# This is less than providers allow, because requests can bunch up in the network.
_BURST_SECONDS = 0.25
_UNKNOWN_WAIT = 1.0  # Nobody can tell when a call in flight will free its slot.


class RateLimit(ForTools):
    """Make model calls wait their turn, so that all runs together stay within the limits.

    Every attempt counts, those of subagents too, wherever this stands in the list. After a 429, all
    calls to that model wait as long as the provider advised.

    Args:
        adaptive: Find the concurrency that the provider allows.
        burst: Requests that may start at once. By default, a quarter of a second's worth.
        token_burst: The same for tokens. By default, nearly a minute's worth.
        key: A function of the request, which gives each tenant its own limits.
        tools: Limit the calls to these tools ("*" for all), in place of model calls.
        max_wait: A call that would wait more seconds than this raises `RateLimitWaitError`.
        limiter: Your own `AsyncLimiter`, to pace the requests.
        backend: Shares the limits among processes.
    """

    control = True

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
        self._queues: dict[Hashable, PermitQueue] = {}
        self._sweep_at = 64
        self._holds = Holds()
        self._estimator = Estimator()
        self._member = Membership()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the limits, and none of the counts."""
        fresh = {"_holds": Holds(), "_estimator": Estimator(), "_member": Membership()}
        return vars(self) | fresh | {"_queues": {}}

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
        return hook != "wrap_model_attempt" or not self._for_tools

    async def lifespan(self) -> AsyncIterator[object]:
        assert self._backend is not None
        async with connect(self._backend, self._member) as connection:
            yield connection

    async def wrap_model_attempt(self, request: ModelRequest) -> ModelFlow:
        if request.model.batched:  # A provider's batches do not count toward its rate limits.
            yield request
            return
        model, estimate, tokens = request.model.unwrapped, 0, 0.0
        if self._limits.token_rate:
            estimate = self._estimator.input(request)
            tokens = self._reservation(request, estimate - expected_free_tokens(model, request))
        async with Call(self, request, endpoint(model), tokens) as call:
            reply = yield request
            if reply.cached:
                call.tokens = 0
            elif self._limits.token_rate and (used := reply.usage.total_tokens):
                free = free_tokens(model, reply.usage)
                call.tokens = max(0, used - free)
                self._estimator.learn(used - max(estimate, free))

    async def wrap_tool_attempt(self, request: ToolRequest) -> ToolFlow:
        name = request.tool_call.name
        # The tool may run a subagent on another thread, whose calls must queue on this loop.
        outer = OWNER_LOOPS.set({id(self): OwnerLoop(request.run), **(OWNER_LOOPS.get() or {})})
        try:
            if self._for_tools and request.tool is not None and self._covers(name):
                async with Call(self, request, name, 0):
                    yield request
            else:
                yield request
        finally:
            OWNER_LOOPS.reset(outer)

    def _reservation(self, request: ModelRequest, estimate: int) -> float:
        estimate, output = max(0, estimate), output_limit(request)
        most = self._limits.largest_request
        if estimate + output > most:
            raise BadRequestError(
                f"{request.model.id}: This request needs about {estimate + output} tokens, and "
                f"{self.name} never has more than {most:.0f} to give. Shorten it, lower "
                "max_tokens, or raise tokens_per_minute or token_burst.",
                model=request.model.id,
            )
        return min(self._limits.token_burst, estimate + (output or self._estimator.output))

    async def _admit(self, call: Call) -> None:
        """Wait for a permit, and give it to the call."""
        queue, run, outer = self._queue_for(call.key), call.request.run, call.outer
        parent = outer and [one for one in outer if one.queue is queue and one.slot]
        permit = Permit(queue, call.target, call.tokens, parent[-1] if parent else None, run=run)
        if self._for_tools and (self._limits.max_concurrent or self._adaptive):
            others = [one for one in outer if one.queue is not queue and one.queue.is_local()]
            permit.holding = frozenset(one.queue for one in others)
            permit.ancestors = tuple(one for one in others if one.run is not run)
        if self._backend is None and queue.is_free(permit):
            await queue.take(permit, queue.meter)
        else:
            await self._wait(call, permit)
        call.permit = permit

    async def _wait(self, call: Call, permit: Permit) -> None:
        request, max_wait = call.request, self._max_wait
        meter: Meter = permit.queue.meter
        if self._backend is not None:
            connection = (call.loop or request).run.resource(self)
            meter = SharedMeter(connection, self._limits, call.key, _name(request), self._holds)
        # A countdown is stopped on its own loop, which `Call` does for a call from another.
        stopped = nullcontext() if call.loop else Countdown.stopped(request)
        with stopped, anyio.move_on_after(max_wait):
            return await permit.queue.enter(permit, meter, max_wait or LONGEST_ADVICE)
        assert max_wait is not None
        # Of those still waiting, only so many can go before their own max_wait is over.
        ahead = 0
        if meter.delay(permit, 0) <= max_wait:
            ahead = min(permit.queue.waiting, int(1 + max_wait * self._limits.request_rate))
        hold = self._holds.left(permit.target)
        wait = max(hold, meter.delay(permit, ahead))
        # A provider's 429, and a limit that all callers share, are not this caller's doing.
        is_own = call.key is not None and call.key != _name(request) and not hold
        raise (TenantRateLimitError if is_own else RateLimitWaitError)(
            f"Not called: {self.name} had no room within max_wait, {max_wait:g} s.",
            retry_after=wait or _UNKNOWN_WAIT,
        )

    def _queue_for(self, key: Hashable) -> PermitQueue:
        if (queue := self._queues.get(key)) is None:
            # Drop idle queues now and then, so that memory does not grow with every key seen.
            if len(self._queues) >= self._sweep_at:
                self._queues = {
                    other: queue
                    for other, queue in self._queues.items()
                    if not (queue.is_idle() and queue.meter.is_full())
                }
                self._sweep_at = max(64, 2 * len(self._queues))
            cap = self._limits.max_concurrent or math.inf
            adaptive = AdaptiveLimit(cap) if self._adaptive else None
            meter = LocalMeter(self._limits, self._limiter)
            queue = self._queues[key] = PermitQueue(meter, self._holds, cap, adaptive)
        return queue


def _name(request: Request) -> str:
    """What is called, by a name that is the same in every process."""
    if isinstance(request, ToolRequest):
        return request.tool_call.name
    model = request.model.unwrapped
    return f"{model.id} {getattr(model, 'base_url', '')}"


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
