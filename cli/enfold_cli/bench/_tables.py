"""Reports as text: one stack, two side by side, or one at several lengths of history."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .._terminal import one_line
from ._findings import notes_on
from ._report import Cost, LoopReport, Report, dearest_first

Row = list[str]
_COLUMNS = ["median", "mean", "blocked", "p99"]
_TOTALS: dict[str, Callable[[LoopReport], Cost]] = {
    "added by the stack": lambda one: one.added,
    "run without it": lambda one: one.bare,
    "run with it": lambda one: one.whole,
}


def as_text(reports: Sequence[Report]) -> str:
    first, last = reports[0], reports[-1]
    if len(reports) == 1:
        tables = [_one_stack(first)]
    else:
        table = _two_stacks if first.workload == last.workload else _sweep
        tables = [table(reports, loop) for loop in first.loops]
    return "\n\n".join([*tables, "\n".join(map(one_line, notes_on(reports)))]).rstrip()


def _one_stack(report: Report) -> str:
    loops = [*report.loops.values()]
    rows = [["Microseconds per run", "calls", *_COLUMNS * len(loops)]]
    for label in dearest_first(loops):
        calls = max(one.hooks[label].calls or 0 for one in loops if label in one.hooks)
        rows.append([label, f"{calls:.3g}", *_cells([one.hooks.get(label) for one in loops])])
    rows += [["outside the hooks", ""], []]
    for one in loops:
        own = sum(cost.us.median for cost in one.hooks.values())
        rows[-2] += [_number(max(0.0, one.added.us.median - own)), "", "", ""]
    rows += [[name, "", *_cells([*map(read, loops)])] for name, read in _TOTALS.items()]
    return _aligned(rows, [f"{loop}, {one.runs} runs" for loop, one in report.loops.items()], 2)


def _two_stacks(reports: Sequence[Report], loop: str) -> str:
    both = [report.loops[loop] for report in reports]

    def row(name: str, old: Cost | None, new: Cost | None) -> Row:
        if old and new:
            change = f"{new.held / old.held - 1:+.0%}" if old.held else ""
        else:
            change = "new" if new else "gone"
        return [name, *_cells([old, new]), change]

    rows = [[f"Microseconds per run, {loop}", *_COLUMNS * 2, "change"]]
    rows += [row(label, *(one.hooks.get(label) for one in both)) for label in dearest_first(both)]
    rows += [[], *(row(name, *map(read, both)) for name, read in _TOTALS.items())]
    return _aligned(rows, [report.agent for report in reports], 1)


def _sweep(reports: Sequence[Report], loop: str) -> str:
    steps = [report.loops[loop] for report in reports]
    rows = [
        [f"Microseconds per run, {loop}; history:", *(f"{r.workload.history}" for r in reports)]
    ]
    for label in dearest_first(steps):
        costs = [one.hooks.get(label) for one in steps]
        rows.append([label, *(_number(cost.held) if cost else "" for cost in costs)])
    rows.append([])
    rows += [[name, *(_number(read(one).held) for one in steps)] for name, read in _TOTALS.items()]
    return _aligned(rows, [], 1)


def _cells(costs: Sequence[Cost | None]) -> Row:
    figures: list[float | None] = []
    for cost in costs:
        figures += [cost.us.median, cost.mean.us, cost.blocked.us, cost.p99] if cost else [None] * 4
    return ["" if figure is None else _number(figure) for figure in figures]


def _number(value: float) -> str:
    return f"{value:.1f}" if 0 < value < 100 else f"{value:.0f}"


def _aligned(rows: list[Row], titles: list[str], first: int) -> str:
    """Each of `titles` stands over one set of `_COLUMNS`, from the column `first` on."""
    rows = [[*map(one_line, row)] for row in rows]
    widths = [max(map(len, column)) + 2 for column in zip(*filter(None, rows), strict=True)]
    heading = " " * (sum(widths[:first]) - 2)
    for n, title in enumerate(map(one_line, titles)):
        start = first + n * len(_COLUMNS)
        span = slice(start, start + len(_COLUMNS))
        widths[start] += max(2, len(title) + 6 - sum(widths[span]))
        heading += f"    {f' {title} ':-^{sum(widths[span]) - 4}}"
    lines = [
        "".join(
            cell.rjust(widths[n]) if n else cell.ljust(widths[0] - 2) for n, cell in enumerate(row)
        )
        for row in rows
    ]
    return "\n".join(map(str.rstrip, [heading, *lines] if titles else lines))
