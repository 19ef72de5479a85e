"""The figures of a measurement, as `--json` prints them."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ._protocol import HookBatch, RunBatch, Samples, Workload

Batch = TypeVar("Batch", HookBatch, RunBatch)
FORMAT = 1


class Spread(Struct, frozen=True):
    """The quartiles of the batches, and the standard error of their median."""

    low: float
    median: float
    high: float
    error: float = 0.0

    @classmethod
    def of(cls, values: Sequence[float]) -> Spread:
        quartiles = statistics.quantiles(values, method="inclusive")
        # Neighbouring batches are not independent, so the error is that of stretches of them.
        size = max(1, min(5, len(values) // 3))
        starts = range(0, len(values) - size + 1, size)
        error = _error([statistics.median(values[n : n + size]) for n in starts])
        return cls(*(round(max(0.0, one), 6) for one in (*quartiles, error)))


class Mean(Struct, frozen=True):
    """Microseconds over all runs, with their standard error."""

    us: float = 0.0
    error: float = 0.0


class Cost(Struct, frozen=True):
    """What something costs in one run. A baseline may lack the fields that have a default.

    The usual CPU time is in three units: microseconds, yardsticks, and runs without middleware.
    `mean` is CPU time too, and `p99` is CPU and blocked time together. `mean_is_fixed` says that
    the mean stayed put while the machine's speed changed.
    """

    us: Spread
    yardsticks: Spread
    calls: float | None = None
    bare_runs: Spread | None = None
    mean: Mean = Mean()
    mean_is_fixed: bool = False
    blocked: Mean = Mean()
    p99: float | None = None

    @property
    def held(self) -> float:
        """The mean microseconds for which no other run can go on."""
        return self.mean.us + self.blocked.us

    @property
    def has_spikes(self) -> bool:
        """Whether some runs cost far more than the usual one, so that the median misleads."""
        usual = self.us.median
        return self.mean.us > 1.5 * usual or (self.p99 or 0) > 4 * (usual + self.blocked.us)


class LoopReport(Struct, frozen=True):
    """`added` is `whole` less `bare`. `hooks` is the part of it that is the hooks' own code.

    `yardstick_width` is the distance between the yardstick's quartiles, as a share of its median.
    """

    runs: int
    yardstick_us: float
    bare: Cost
    whole: Cost
    added: Cost
    hooks: dict[str, Cost]
    yardstick_width: float = 0.0


class Report(Struct, frozen=True):
    format: int
    agent: str
    enfold: str
    python: str
    workload: Workload
    loops: dict[str, LoopReport]
    notes: list[str]
    regressions: list[str] | None = None
    tools: list[str] | None = None  # all that the model is offered


def dearest_first(loops: Sequence[LoopReport]) -> list[str]:
    """The hooks that were called in any of them."""
    called = [(label, cost) for one in loops for label, cost in one.hooks.items() if cost.calls]
    return [*dict(sorted(called, key=lambda pair: -pair[1].held))]


def summed_up(processes: Sequence[Samples]) -> LoopReport:
    timed = [batch for one in processes for batch in one.hook_batches]
    untimed = [batch for one in processes for batch in one.run_batches]
    runs = sum(one.runs for one in processes)

    def of_hook(label: str) -> Cost:
        histogram = sum((Counter(one.histograms.get(label)) for one in processes), Counter[float]())
        return replace(
            _cost(timed, lambda batch: batch.hooks[label].cpu if label in batch.hooks else 0),
            calls=round(sum(one.calls.get(label, 0) for one in processes) / runs, 3),
            blocked=_mean(
                timed, lambda batch: batch.hooks[label].blocked if label in batch.hooks else 0
            ),
            p99=_p99(histogram),
        )

    blocked = _mean(timed, lambda batch: sum(time.blocked for time in batch.hooks.values()))
    yardstick = Spread.of([batch.yardstick for batch in timed])
    labels = dict.fromkeys(label for one in processes for label in one.calls)
    return LoopReport(
        runs=runs,
        yardstick_us=yardstick.median,
        yardstick_width=round((yardstick.high - yardstick.low) / yardstick.median, 4),
        bare=_cost(untimed, lambda batch: batch.bare),
        whole=replace(_cost(untimed, lambda batch: batch.whole), blocked=blocked),
        added=replace(_cost(untimed, lambda batch: batch.whole - batch.bare), blocked=blocked),
        hooks={label: of_hook(label) for label in labels},
    )


def _cost(batches: Sequence[Batch], read: Callable[[Batch], float]) -> Cost:
    mean, speed = _mean(batches, read), statistics.median(batch.yardstick for batch in batches)
    at_one_speed = _mean(batches, lambda batch: read(batch) * speed / batch.yardstick)
    return Cost(
        us=Spread.of([read(batch) for batch in batches]),
        yardsticks=Spread.of([read(batch) / batch.yardstick for batch in batches]),
        bare_runs=Spread.of([read(batch) / batch.bare for batch in batches]),
        mean=mean,
        mean_is_fixed=mean.error < at_one_speed.error / 3,
    )


def _mean(batches: Sequence[Batch], read: Callable[[Batch], float]) -> Mean:
    """The error is that of stretches of 100 runs, or of the batches if runs are few."""
    total = sum(batch.runs for batch in batches)
    stretches, time, runs = [], 0.0, 0
    for batch in batches:
        time, runs = time + read(batch) * batch.runs, runs + batch.runs
        if runs >= 100 or total < 300:
            stretches.append(time / runs)
            time, runs = 0.0, 0
    mean = sum(read(batch) * batch.runs for batch in batches) / total
    return Mean(round(max(0.0, mean), 2), round(_error(stretches), 2))


def _error(averages: Sequence[float]) -> float:
    return statistics.stdev(averages) / math.sqrt(len(averages))


def _p99(histogram: Counter[float]) -> float:
    """The time that the slowest 1% of the runs reach."""
    slowest = max(1, histogram.total() // 100)
    for time in sorted(histogram, reverse=True):
        slowest -= histogram[time]
        if slowest <= 0:
            return max(0.0, time)
    return 0.0
