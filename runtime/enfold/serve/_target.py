"""What the routes need of the thing that they serve."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable
from typing import Annotated, Any, Generic, TypeVar

from msgspec import Meta, Struct

from ..events import Event
from ._routing import Caller, Schema

Prepared = TypeVar("Prepared")
Chunks = Callable[[Any], Awaitable[None]]
Watcher = Callable[[Event], Awaitable[None]]

MAX_THREAD_ID = 128
ThreadId = Annotated[str, Meta(min_length=1, max_length=MAX_THREAD_ID, pattern="^[^/]+$")]


class Configurable(Struct):
    thread_id: ThreadId | int | None = None
    state: dict[str, Any] | None = None
    context: Any = None


class Target(ABC, Generic[Prepared]):
    """What the routes serve."""

    name: str
    input_schema: Schema
    output_schema: Schema
    configurable: tuple[str, ...] = ()

    @abstractmethod
    def prepare(self, caller: Caller, input: Any, config: Configurable) -> Prepared:
        """Check a request, and refuse it before anything runs."""

    @abstractmethod
    async def invoke(self, prepared: Prepared) -> Any:
        """The output."""

    def line(self, prepared: Prepared) -> Hashable:
        """Inputs of a batch that are in the same line run in order."""
        return object()

    async def stream(self, prepared: Prepared, give: Chunks, watch: Watcher | None = None) -> Any:
        """Give the output in chunks, and return it whole."""
        output = await self.invoke(prepared)
        await give(output)
        return output
