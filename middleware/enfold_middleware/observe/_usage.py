"""Totals of tokens and cost."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Callable, Iterable
from importlib.util import find_spec
from typing import Any

from msgspec import Struct

from enfold import (
    Middleware,
    ModelFlow,
    ModelRequest,
    Run,
    Usage,
)
from enfold.tokens import Prices, checked_prices, cost_of, price_list

from .._calling import maybe_await
from .._lineage import owning_run

Tags = str | Iterable[str] | None

MAX_KEYS = 10_000
OTHER = "(other)"

_lock = threading.Lock()  # event loops in several threads may share a tracker


class Total(Struct, frozen=True):
    """`cost` is in US dollars, and leaves out the `unpriced` calls."""

    calls: int = 0
    usage: Usage = Usage()
    cost: float = 0.0
    unpriced: int = 0

    def __add__(self, other: Total) -> Total:
        return Total(
            self.calls + other.calls,
            self.usage + other.usage,
            self.cost + other.cost,
            self.unpriced + other.unpriced,
        )


class UsageTracker(Middleware):
    """Add up every answered model request, with side calls and child runs.

    Read `total`, `by_model` and `by_tag`. `tag(run)` names a top run's tag, or several; its
    children count under the same. Costs need the extra `cost`, or `prices` as for `cost_of`.
    """

    inherit = True

    def __init__(
        self,
        *,
        tag: Callable[[Run], Tags | Awaitable[Tags]] | None = None,
        prices: Prices | None = None,
    ) -> None:
        if tag is not None and not callable(tag):
            raise TypeError("tag is a function of the run, as in lambda run: run.context.team.")
        self._tag = tag
        self._prices = checked_prices(prices)
        self._has_list = find_spec("genai_prices") is not None
        if self._has_list:
            price_list()
        self.reset()

    def reset(self) -> None:
        """Start again from zero."""
        with _lock:
            self.total = Total()
            self.by_model: dict[str, Total] = {}
            self.by_tag: dict[str, Total] = {}

    async def wrap_model_attempt(self, request: ModelRequest) -> ModelFlow:
        tags = await self._tags(request.run)
        reply = yield request
        if reply.cached:
            return
        model = request.model.id
        priceable = self._has_list or model in self._prices
        cost = cost_of(reply.usage, request.model, prices=self._prices) if priceable else None
        call = Total(1, reply.usage, cost or 0.0, int(cost is None))
        with _lock:
            self.total += call
            _add(self.by_model, model, call)
            for tag in tags:
                _add(self.by_tag, tag, call)

    async def _tags(self, run: Run) -> Iterable[str]:
        if self._tag is None:
            return ()
        run = owning_run(self, run)
        tags: set[str] | None = run.locals.get(self)
        if tags is None:
            given: Any = await maybe_await(self._tag(run))
            several = isinstance(given, Iterable) and not isinstance(given, str)
            listed = given if several else [given]
            tags = run.locals[self] = {str(tag) for tag in listed if tag is not None}
        return tags


def _add(totals: dict[str, Total], key: str, call: Total) -> None:
    key = key if key in totals or len(totals) < MAX_KEYS else OTHER
    totals[key] = totals.get(key, Total()) + call
