"""What goes into a batch, what comes out, and how one can fail as a whole."""

from __future__ import annotations

from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from typing import Any, Generic, Protocol, SupportsFloat

from msgspec import Struct

from .._api.requests import OutputT, RunResult
from .._values.input import Input
from ..errors import EnfoldError
from ..messages import NO_USAGE, StopReason, Usage
from ..models import Model


class BatchError(EnfoldError):
    """The batch cannot go on, or an item could not travel to a worker or back."""


class BatchStoppedError(BatchError):
    """Too many items failed, so the rest were not started. The last failure is the cause."""


class CapReachedError(BatchStoppedError):
    """The batch has spent its `max_cost` or `token_budget`, so the rest were not started."""


class RowError(EnfoldError):
    """A row of a table cannot run, as when its cell is empty. The message says where it is."""


class WorkerLostError(BatchError):
    """Each of several workers died while it held this item."""


class IncompleteError(EnfoldError):
    """The item's run ended without a whole answer. Its `result` has the text and the reason."""


class BatchInput(Struct, frozen=True):
    """An input with options of its own, as for `agent.run`.

    `key` makes it safe to send an input again: if the last turn of its thread has that key, the
    turn is resumed, or its result returned, and no new one starts. An incomplete turn is tried
    again. `tag` is for the caller, who finds it on the item; it never goes to a worker.
    """

    input: Input
    thread_id: str | None = None
    context: Any = None
    state: Mapping[str, Any] | None = None
    key: str | None = None
    tag: Any = None


class BatchItem(Struct, Generic[OutputT], frozen=True):
    """How one input ended: with a `result`, which may be a pause, or else with an `error`.

    An incomplete run has both: its `result`, and an `IncompleteError`, since it did not succeed.
    `index` is the input's position, from 0. `usage` and `cost` count a failed run's calls too.
    `cost` is None unless the batch has a `price` that knew every model called.
    """

    index: int
    input: Input
    result: RunResult[OutputT] | None = None
    error: Exception | None = None
    usage: Usage = NO_USAGE
    cost: float | None = None
    thread_id: str | None = None
    tag: Any = None


class DataFrame(Protocol):
    """A pandas, Polars or Arrow table."""

    @property
    def columns(self) -> Any: ...


Inputs = Iterable[Input | BatchInput] | AsyncIterable[Input | BatchInput]
Price = Callable[[Model, Usage], SupportsFloat | None]
Finish = Callable[[BatchItem[Any]], None]


_CAUSES: dict[StopReason | None, str] = {
    "length": "The reply was cut off. Raise the model's max_tokens, or ask for less.",
    "limit": "A limit ended the run before it had an answer. The output is its notice.",
    "moderation": "Moderation ended the run before it had an answer. The output is its notice.",
    "error": "The model failed. The output is the reply that stood in for its answer.",
}


def error_of(result: RunResult[Any]) -> IncompleteError | None:
    if result.status != "incomplete":
        return None
    return IncompleteError(_CAUSES.get(result.stop_reason, "The run has no whole answer."))


def is_frame(inputs: object) -> bool:
    """Iterating over a data frame gives its columns or their names, and never its rows."""
    return hasattr(type(inputs), "columns")


def failed(index: int, given: BatchInput, error: Exception) -> BatchItem[Any]:
    """The item of an input that has no run to show."""
    return BatchItem(index, given.input, error=error, thread_id=given.thread_id, tag=given.tag)
