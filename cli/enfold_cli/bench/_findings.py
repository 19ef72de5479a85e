"""What the figures show that a reader should not miss."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ._report import Cost, Report, dearest_first

# Microseconds in a run, below which nothing is pointed out.
BLOCKING = 100
SPIKE = 2000
GROWTH = 100


def notes_on(reports: Sequence[Report]) -> list[str]:
    """The lines under the table. Of two stacks, a line names the one that it is about."""
    first, last = reports[0], reports[-1]
    if first.workload != last.workload:
        notes = dict.fromkeys(note for one in reports for note in one.notes)
        return [*_stalls(last), *_growth(first, last), *notes, *_never_called(last)]
    each = [[*_stalls(one), *one.notes, *_never_called(one)] for one in reports]
    shared = [line for line in each[0] if line in each[-1]]
    own = [
        f"{one.agent}: {line}"
        for one, lines in zip(reports, each, strict=True)
        for line in lines
        if line not in shared
    ]
    return own + shared


def _costs(report: Report, label: str) -> list[Cost]:
    return [loop.hooks[label] for loop in report.loops.values() if label in loop.hooks]


def _stalls(report: Report) -> Iterator[str]:
    for label in dearest_first([*report.loops.values()]):
        cost = max(_costs(report, label), key=lambda cost: cost.held)
        # A single stall, such as a page fault, gives a mean no larger than its error.
        if cost.blocked.us >= max(BLOCKING, 1.2 * cost.blocked.error):
            yield (
                f"{label} blocks the event loop for {cost.blocked.us / 1e3:.1f} ms a run. "
                "Await the call, or move it to a thread."
            )
        if cost.has_spikes and cost.p99 and cost.p99 >= SPIKE + cost.blocked.us:
            yield f"{label} has spikes: 1% of its runs take {cost.p99 / 1e3:.1f} ms or more."


def _growth(shortest: Report, longest: Report) -> Iterator[str]:
    messages = longest.workload.history - shortest.workload.history
    for label in dearest_first([*longest.loops.values()]):
        before, after = (
            min((cost.held for cost in _costs(report, label)), default=0)
            for report in (shortest, longest)
        )
        # A long history empties the CPU's caches, which alone can double a small cost.
        if after > max(3 * before, before + GROWTH):
            each = (after - before) / messages
            yield f"{label} grows with the history, by {each:.2f} us a message."


def _never_called(report: Report) -> Iterator[str]:
    loops = [*report.loops.values()]
    called = dearest_first(loops)
    if idle := [label for label in loops[0].hooks if label not in called]:
        streams = not report.workload.stream and any("transform_stream" in one for one in idle)
        yield f"Never called: {', '.join(idle)}.{' Try --stream.' if streams else ''}"
