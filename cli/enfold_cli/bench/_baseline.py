"""Comparing a measurement with a saved one, perhaps from another machine."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from .._errors import UsageError
from ._protocol import Workload
from ._report import FORMAT, Cost, LoopReport, Mean, Report, Spread

# A smaller rise is not worth a failed build.
FLOOR = 0.01  # of the run without middleware
NOISY_FLOOR = 0.1  # likewise, for a mean, and for a difference of two timings
CPU_FLOOR = 6  # microseconds; a few cache misses cost that much
BLOCKED_FLOOR = 100  # microseconds
_MEDIAN = "median CPU time"


def read_baseline(path: Path, workload: Workload, loops: list[str]) -> Report:
    try:
        baseline = msgspec.json.decode(path.read_text("utf-8-sig"), type=Report)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Make it with --save.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not a baseline: {error}. Make one with --save.") from None
    if baseline.format != FORMAT:
        raise UsageError(f"{path} is from another version of enfold. Make it again with --save.")
    for name, value in msgspec.structs.asdict(baseline.workload).items():
        if value != getattr(workload, name):
            raise UsageError(
                f"{path} measured another run: its {name!r} differs. "
                "Pass the options that made it, or make it again with --save."
            )
    if not baseline.loops.keys() & {*loops}:
        raise UsageError(f"{path} has no figures for {loops[0]}. Make it again with --save.")
    if not all(
        min(loop.bare.yardsticks.median, loop.yardstick_us) > 0 for loop in baseline.loops.values()
    ):
        raise UsageError(f"{path} is damaged: its run takes no time. Make it again with --save.")
    return baseline


def caveats(baseline: Report, report: Report) -> list[str]:
    """What the comparison leaves out, or takes on trust."""
    notes = [f"The baseline has no {loop}." for loop in report.loops if loop not in baseline.loops]
    if baseline.python.split(".")[:2] != report.python.split(".")[:2]:
        notes.append(f"The baseline is from Python {baseline.python}, whose costs differ.")
    if baseline.agent != report.agent:
        notes.append(f"The baseline is of {baseline.agent}.")
    if any(loop.bare.bare_runs is None for loop in baseline.loops.values()):
        notes.append("The baseline has no means or blocked times. To compare them, --save anew.")
    known = {label for loop in baseline.loops.values() for label in loop.hooks}
    if new := {label for loop in report.loops.values() for label in loop.hooks} - known:
        notes.append(f"New, so checked only with the whole stack: {', '.join(sorted(new))}.")
    return notes


def regressions(baseline: Report, report: Report, tolerance: float) -> dict[str, str]:
    """A line for each cost that has risen, by loop and name."""
    # The run without middleware can serve as a unit only while it is the same work.
    was, now = ((one.enfold, one.python, one.tools) for one in (baseline, report))
    same_run = was == now
    return {
        f"{loop}: {name}": f"{loop}: {name} {rise}"
        for loop, figures in report.loops.items()
        if loop in baseline.loops
        for name, rise in _risen(baseline.loops[loop], figures, tolerance, same_run)
    }


class _Change(NamedTuple):
    """Microseconds, with `before` brought to the machine's present speed."""

    what: str
    before: float
    after: float
    error: float
    floor: float

    @classmethod
    def of(cls, what: str, old: Mean, new: Mean, slowdown: float, floor: float) -> _Change:
        return cls(
            what, old.us * slowdown, new.us, math.hypot(old.error * slowdown, new.error), floor
        )

    def exceeds(self, tolerance: float) -> bool:
        # A mean has a wider margin, since a few stalls more or less make its error uncertain too.
        noise = (2 if self.what == _MEDIAN else 3) * self.error
        return self.after - self.before > max(self.before * tolerance, self.floor, noise)


class _Unit(NamedTuple):
    """A hook's old and new cost in one unit, and a factor by which the old is allowed to grow."""

    old: Spread
    new: Spread
    factor: float = 1

    @property
    def unsteadiness(self) -> float:
        return sum(one.error / one.median for one in (self.old, self.new) if one.median)

    def change(self, us: float, floor: float) -> _Change:
        scale = us / self.new.median if self.new.median else 0
        old, new = (Mean(one.median * scale, one.error * scale) for one in (self.old, self.new))
        return _Change.of(_MEDIAN, old, new, self.factor, floor)


def _steadiest(yardstick: _Unit, *others: _Unit) -> _Unit:
    """The unit that suits a hook, which is the one in which its batches agree best.

    A hook that computes follows the yardstick. One that touches much memory suffers from other
    processes as a whole run does. One that polls until a deadline follows neither. The others
    drift further between measurements than the yardstick does, so they must be twice as steady.
    """
    best = min(others, key=lambda unit: unit.unsteadiness)
    return best if 2 * best.unsteadiness < yardstick.unsteadiness else yardstick


def _risen(
    was: LoopReport, now: LoopReport, tolerance: float, same_run: bool
) -> Iterator[tuple[str, str]]:
    bare, speed = now.bare.us.median, now.yardstick_us / was.yardstick_us
    # A machine's speed drifts while it is measured. A difference of that size may be more drift.
    alike = abs(speed - 1) <= 2 * (was.yardstick_width + now.yardstick_width)
    slowdown = max(speed, 1) if alike else speed
    # A busy machine empties the CPU's caches, which slows a run more than it does the yardstick.
    crowding = max(1, now.bare.yardsticks.median / was.bare.yardsticks.median)

    def changes(old: Cost, new: Cost, *, is_hook: bool) -> Iterator[_Change]:
        floor = max(CPU_FLOOR, (FLOOR if is_hook else NOISY_FLOOR) * bare)
        if is_hook and same_run and old.bare_runs and new.bare_runs:
            # The hooks that suffer most from crowding do so by half as much again as a run does.
            run = _Unit(old.bare_runs, new.bare_runs, crowding**0.5)
            yardstick = _Unit(old.yardsticks, new.yardsticks)
            unit = _steadiest(yardstick, run, *[_Unit(old.us, new.us)] * alike)
            if unit is yardstick and run.unsteadiness < yardstick.unsteadiness:
                # It may touch much memory after all, and have lost half of what the whole run did.
                floor = max(floor, (bare - bare / crowding) / 2)
            yield unit.change(new.us.median, floor)
        else:
            before, after = (Mean(one.us.median, one.us.error) for one in (old, new))
            yield _Change.of(_MEDIAN, before, after, max(slowdown, speed * crowding), floor)
        if old.bare_runs:
            yield _Change.of("blocked time", old.blocked, new.blocked, 1, BLOCKED_FLOOR)
            # Only rare costs need the mean, which a busy machine moves far more than the median.
            if new.has_spikes:
                fixed = alike and old.mean_is_fixed and new.mean_is_fixed
                factor = 1 if fixed else slowdown
                yield _Change.of("mean CPU time", old.mean, new.mean, factor, NOISY_FLOOR * bare)

    found = {
        label: changes(was.hooks[label], cost, is_hook=True)
        for label, cost in now.hooks.items()
        if label in was.hooks
    }
    # This covers new hooks.
    found["the whole stack"] = changes(was.added, now.added, is_hook=False)
    for name, candidates in found.items():
        if rise := next((one for one in candidates if one.exceeds(tolerance)), None):
            yield name, f"rose from {rise.before:.1f} to {rise.after:.1f} us of {rise.what}"
