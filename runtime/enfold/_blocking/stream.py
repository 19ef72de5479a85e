"""A run's events, for a plain `for` loop."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Generic, Self

import anyio

from .._api.requests import OutputT, RunResult
from .._launch.event_stream import EventStream
from ..actors._turn_events import TurnEvents
from ..events import Event
from .host import Host, Task


class BlockingStream(Generic[OutputT]):
    """Iterate inside `with`. It is the async stream in all else: see that for leaving early."""

    _events: EventStream[OutputT] | TurnEvents[OutputT] | None = None

    def __init__(
        self,
        find_host: Callable[[], Host],
        make: Callable[[], EventStream[OutputT] | TurnEvents[OutputT]],
    ) -> None:
        self._find_host, self._make = find_host, make

    @property
    def result(self) -> RunResult[OutputT]:
        return self._entered().result

    @property
    def turn(self) -> str | None:
        """For an actor's events, the id of the message."""
        return events.turn if isinstance(events := self._entered(), TurnEvents) else None

    @property
    def cursor(self) -> str | None:
        """For an actor's events, the place after the last one, for `attach(after=)`."""
        return events.cursor if isinstance(events := self._entered(), TurnEvents) else None

    def __enter__(self) -> Self:
        if self._events is not None:
            raise RuntimeError("A stream runs once. Ask for another one.")
        entered: Future[None] = Future()

        async def hold() -> None:  # One task must both enter and leave the block.
            self._leave = anyio.Event()
            async with self._make() as self._events:
                entered.set_result(None)
                await self._leave.wait()

        self._host, self._holder = self._find_host(), Task(hold)
        try:
            self._host.start(self._holder)
            wait([entered, self._holder.done], return_when=FIRST_COMPLETED)
        except BaseException:
            self._host.cancel(self._holder)
            raise
        if not entered.done():
            self._holder.done.result()
        return self

    def __exit__(self, kind: type[BaseException] | None, *exc_info: Any) -> None:
        if kind is not None:
            self._host.cancel(self._holder)
        elif not self._holder.done.done():
            self._host.send(self._leave.set)
            self._holder.done.result()

    def __iter__(self) -> Self:
        self._entered()
        return self

    def __next__(self) -> Event:
        events = self._entered()
        # A stream that is open may finish while the agent waits to close.
        event = self._host.call(lambda: anext(events, None), even_if_closing=True)
        if event is None:
            raise StopIteration
        return event

    def _entered(self) -> EventStream[OutputT] | TurnEvents[OutputT]:
        if self._events is None:
            raise RuntimeError("Enter the stream first: `with agent.stream(...) as events:`.")
        return self._events
