"""Comparing a measurement with a saved one, perhaps from another machine."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import msgspec

from .._errors import UsageError
from ._protocol import Workload
from ._report import FORMAT, Cost, LoopReport, Report

FLOOR = 0.02  # of the run without middleware: a smaller rise is not worth a failed build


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
    if not all(loop.bare.yardsticks.median > 0 for loop in baseline.loops.values()):
        raise UsageError(f"{path} is damaged: its run takes no time. Make it again with --save.")
    return baseline


def caveats(baseline: Report, report: Report) -> list[str]:
    """What the comparison leaves out, or takes on trust."""
    notes = [f"The baseline has no {loop}." for loop in report.loops if loop not in baseline.loops]
    if baseline.python.split(".")[:2] != report.python.split(".")[:2]:
        notes.append(f"The baseline is from Python {baseline.python}, whose costs differ.")
    if baseline.agent != report.agent:
        notes.append(f"The baseline is of {baseline.agent}.")
    known = {label for loop in baseline.loops.values() for label in loop.hooks}
    if new := {label for loop in report.loops.values() for label in loop.hooks} - known:
        notes.append(f"New, so checked only with the whole stack: {', '.join(sorted(new))}.")
    return notes


def regressions(baseline: Report, report: Report, tolerance: float) -> dict[str, str]:
    """A line for each cost that has risen, by loop and name."""
    return {
        f"{loop}: {name}": f"{loop}: {name} {rise}"
        for loop, now in report.loops.items()
        if loop in baseline.loops
        for name, rise in _risen(baseline.loops[loop], now, tolerance)
    }


def _risen(was: LoopReport, now: LoopReport, tolerance: float) -> Iterator[tuple[str, str]]:
    """A cost has risen if even its low quartile is well past the baseline's high one."""
    floor = FLOOR * now.bare.yardsticks.median
    # A busy machine empties the CPU's caches, which slows a run more than it does the yardstick.
    slowdown = max(1.0, now.bare.yardsticks.median / was.bare.yardsticks.median)

    def check(name: str, old: Cost, new: Cost, floor: float) -> Iterator[tuple[str, str]]:
        if new.yardsticks.low > old.yardsticks.high * slowdown * (1 + tolerance) + floor:
            before, after = (one.yardsticks.median * now.yardstick_us for one in (old, new))
            yield name, f"rose from {before:.1f} to {after:.1f} us, at this machine's speed"

    for label in [label for label in now.hooks if label in was.hooks]:
        yield from check(label, was.hooks[label], now.hooks[label], floor)
    # This covers new hooks. It is a difference of two timings, so its noise is that of both.
    yield from check("the whole stack", was.added, now.added, 5 * floor)
