"""The options of a batch, and checks of what it is given."""

from __future__ import annotations

import os
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypedDict

from .._launch.runner import Runnable
from ._items import Price, is_frame

if TYPE_CHECKING:
    from distributed import Client


class EngineOptions(TypedDict, total=False):
    """The options that `Batch` describes."""

    concurrency: int
    ordered: bool
    window: int | None
    timeout: float | None
    max_failure_rate: float | None
    price: Price | None
    max_cost: float | None
    token_budget: int | None
    workers: int | None
    scheduler: str | Client | None
    build: Callable[[], Runnable] | None


class BatchOptions(EngineOptions, total=False):
    """The options of `agent.batch`. These are for rows, and `Batch` describes the others.

    `prompt` makes each input from a row's fields, with any files from `file_root`. `id_column`
    names the field of a row's id, and `context` serves rows that have none. `output` is a file for
    the results: rows that have one there do not run, unless they failed and `retry_failed` is set.
    Only the first `limit` rows run.
    """

    prompt: str | None
    id_column: str | None
    file_root: str | os.PathLike[str] | None
    context: Any
    output: str | os.PathLike[str] | None
    retry_failed: bool
    limit: int | None


def check_inputs(inputs: object) -> None:
    is_one = isinstance(inputs, str | bytes | Mapping)
    if is_one or is_frame(inputs) or not isinstance(inputs, Iterable | AsyncIterable):
        raise TypeError(
            f"A batch takes a list or another iterable of inputs, not {type(inputs).__name__}. "
            "For one input, use agent.run."
        )


def check_count(name: str, count: object) -> None:
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"{name} is a whole number from 1, not {count!r}.")
