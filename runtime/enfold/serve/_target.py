"""What the routes need of the thing that they serve."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable
from typing import Annotated, Any, Generic, TypeVar

from msgspec import Meta, Struct
from starlette.background import BackgroundTask

from ..events import Event
from ._responses import while_connected
from ._routing import Caller, Schema

T = TypeVar("T")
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
    async def prepare(
        self, caller: Caller, input: Any, config: Configurable, idempotency_key: str | None
    ) -> Prepared:
        """Check a request, and refuse it before anything runs."""

    @abstractmethod
    async def invoke(self, prepared: Prepared) -> Any:
        """The output."""

    async def outcome(
        self, caller: Caller, work: Callable[[Prepared], Awaitable[T]], prepared: Prepared
    ) -> T:
        """Await `work`, and cancel it if the client leaves and nothing would keep its outcome."""
        if self.outlives_client(prepared):
            return await work(prepared)
        return await while_connected(caller.request.receive, work, prepared)

    def is_open(self) -> bool:
        """Whether a request can be served without opening anything for it."""
        return True

    def outlives_client(self, prepared: Prepared) -> bool:
        return False

    def afterwards(self, prepared: Prepared) -> BackgroundTask | None:
        """What a request has to wait for if its response ends before its run."""
        return None

    def line(self, prepared: Prepared) -> Hashable:
        """Inputs of a batch that are in the same line run in order."""
        return object()

    async def stream(self, prepared: Prepared, give: Chunks, watch: Watcher | None = None) -> Any:
        """Give the output in chunks, and return it whole."""
        output = await self.invoke(prepared)
        await give(output)
        return output
