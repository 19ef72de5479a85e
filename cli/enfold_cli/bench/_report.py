"""The figures of a measurement, as data and as a table."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence

from msgspec import Struct

from .._terminal import one_line
from ._protocol import Batch, Samples, Workload

FORMAT = 1


class Spread(Struct, frozen=True):
    """The quartiles of the batches."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Spread:
        quartiles = statistics.quantiles(values, method="inclusive")
        return cls(*(round(max(0.0, one), 4) for one in quartiles))


class Cost(Struct, frozen=True):
    """CPU time for one run: in microseconds, and in yardsticks, which travel between machines."""

    us: Spread
    yardsticks: Spread
    calls: float | None = None


class LoopReport(Struct, frozen=True):
    """`added` is `whole` less `bare`. `hooks` is the part of it that is the hooks' own code."""

    runs: int
    yardstick_us: float
    bare: Cost
    whole: Cost
    added: Cost
    hooks: dict[str, Cost]


class Report(Struct, frozen=True):
    format: int
    agent: str
    enfold: str
    python: str
    workload: Workload
    loops: dict[str, LoopReport]
    notes: list[str]
    regressions: list[str] | None = None


def summed_up(processes: Sequence[Samples]) -> LoopReport:
    batches = [batch for one in processes for batch in one.batches]
    runs = sum(one.runs for one in processes)

    def cost(read: Callable[[Batch], float], calls: float | None = None) -> Cost:
        relative = [read(batch) / batch.yardstick for batch in batches]
        return Cost(Spread.of([*map(read, batches)]), Spread.of(relative), calls)

    def of_hook(label: str) -> Cost:
        calls = sum(one.calls.get(label, 0) for one in processes) / runs
        return cost(lambda batch: batch.hooks.get(label, 0.0), round(calls, 3))

    return LoopReport(
        runs=runs,
        yardstick_us=Spread.of([batch.yardstick for batch in batches]).median,
        bare=cost(lambda batch: batch.bare),
        whole=cost(lambda batch: batch.whole),
        added=cost(lambda batch: batch.whole - batch.bare),
        hooks={label: of_hook(label) for one in processes for label in one.calls},
    )


def table(report: Report) -> str:
    loops = report.loops.values()
    hooks = next(iter(loops)).hooks
    called = [label for label in hooks if any(one.hooks[label].calls for one in loops)]
    called.sort(key=lambda label: -hooks[label].us.median)

    def shown(cost: Cost) -> list[str]:
        return [_number(cost.us.median), f"{_number(cost.us.low)}-{_number(cost.us.high)}"]

    def row(name: str, calls: str, read: Callable[[LoopReport], list[str]]) -> list[str]:
        return [name, calls, *(cell for one in loops for cell in read(one))]

    def hook_row(label: str) -> list[str]:
        calls = f"{hooks[label].calls:.3g}"
        return row(one_line(label), calls, lambda one: shown(one.hooks[label]))

    def rest(one: LoopReport) -> list[str]:
        own = sum(cost.us.median for cost in one.hooks.values())
        return [_number(max(0.0, one.added.us.median - own)), ""]

    rows = [
        [
            "CPU microseconds per run",
            "calls",
            *(c for loop in report.loops for c in (loop, "spread")),
        ],
        *map(hook_row, called),
        row("outside the hooks", "", rest),
        [],
        row("added by the stack", "", lambda one: shown(one.added)),
        row("run without it", "", lambda one: shown(one.bare)),
        row("run with it", "", lambda one: shown(one.whole)),
    ]
    widths = [max(map(len, column)) for column in zip(*filter(None, rows), strict=True)]
    lines = [
        "  ".join(
            cell.rjust(widths[n]) if n else cell.ljust(widths[0]) for n, cell in enumerate(cells)
        )
        for cells in rows
    ]
    notes = [*report.notes]
    if idle := [label for label in hooks if label not in called]:
        streams = not report.workload.stream and any("transform_stream" in one for one in idle)
        notes.append(f"Never called: {', '.join(idle)}.{' Try --stream.' if streams else ''}")
    return "\n".join([*map(str.rstrip, lines), "", *map(one_line, notes)]).rstrip()


def _number(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:.0f}"
