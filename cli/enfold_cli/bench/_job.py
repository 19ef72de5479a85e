"""What the command asks of a measuring process, and what it gets back."""

from __future__ import annotations

from typing import Any

from msgspec import Struct


class Workload(Struct, frozen=True):
    """The scripted run. Two measurements compare only if theirs are equal."""

    prompt: str
    reply: str | None
    result: str
    tools: list[str] | None
    history: int
    stream: bool


class Job(Struct, frozen=True):
    target: str
    loop: str
    seconds: float
    workload: Workload
    context: str | None
    state: dict[str, Any] | None
    answer: Any
    without: list[str]
    allow_network: bool


class Batch(Struct):
    """Microseconds for one run, as the mean of a few. `yardstick` is the machine's speed."""

    yardstick: float
    bare: float
    whole: float
    hooks: dict[str, float]


class Samples(Struct, tag=True):
    """`calls` has every hook, with its calls in all of the `runs` in which hooks were timed."""

    batches: list[Batch] = []
    calls: dict[str, int] = {}
    runs: int = 0
    tools: list[str] = []
    notes: list[str] = []


class Failure(Struct, tag=True):
    message: str
    misuse: bool
