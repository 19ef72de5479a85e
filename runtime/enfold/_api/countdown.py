"""Time limits that count a call's own work, and not its wait in a queue."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import inf

import anyio

from .requests import ModelRequest, ToolRequest
from .run import Run

Call = ModelRequest | ToolRequest | Run

_ENTERED: ContextVar[tuple[Countdown, ...]] = ContextVar("enfold.countdowns", default=())


class Countdown:
    """A deadline for one model or tool call, whose clock stops while the call waits in a queue.

    It cancels `scope` once the call made inside `with countdown` has had its `seconds`.

    Args:
        call: The call's request or, in a tool, the tool's `Run`.
        is_limit: The call is made inside `scope` too, so that it fails when the time is up.
    """

    def __init__(self, call: Call, seconds: float, *, is_limit: bool = True) -> None:
        self.is_limit = is_limit
        self.scope = anyio.CancelScope(deadline=anyio.current_time() + seconds)
        self._call = _identify(call)
        self._left = seconds
        self._waits = 0

    def __enter__(self) -> None:
        self._token = _ENTERED.set((*_ENTERED.get(), self))

    def __exit__(self, *exc_info: object) -> None:
        _ENTERED.reset(self._token)

    @staticmethod
    def of(call: Call) -> list[Countdown]:
        """The countdowns of this very call, without those of a tool inside which it is made."""
        wanted = _identify(call)
        return [one for one in _ENTERED.get() if one._call == wanted]

    @staticmethod
    @contextmanager
    def stopped(call: Call) -> Iterator[None]:
        """Time spent in this block is not charged to the call."""
        countdowns = Countdown.of(call)
        for one in countdowns:
            one._stop()
        try:
            yield
        finally:
            for one in countdowns:
                one._start()

    def _stop(self) -> None:
        self._waits += 1
        if self._waits == 1:
            self._left = self.scope.deadline - anyio.current_time()
            self.scope.deadline = inf

    def _start(self) -> None:
        self._waits -= 1
        if not self._waits:
            self.scope.deadline = anyio.current_time() + self._left


def _identify(call: Call) -> tuple[Run, bool]:
    """A model call made inside a tool has the tool's `Run`, so the kind is part of the identity."""
    if isinstance(call, ModelRequest):
        return call.run, True
    return (call.run if isinstance(call, ToolRequest) else call), False
