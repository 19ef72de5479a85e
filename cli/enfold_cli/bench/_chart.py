"""Reports as a picture: a bar for each hook, or a line for each over the history's length."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from enfold import needs_extra

from .._terminal import one_line
from ._report import Report, dearest_first

with needs_extra("charts"):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

MOST_BARS = 20
MOST_LINES = 8
_COLOURS = ["#0072b2", "#009e73"]  # With the red of blocking, these suit the colour-blind.
_STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "text.parse_math": False,  # A hook's name may have dollar signs.
}


def draw(reports: Sequence[Report], path: Path) -> None:
    """One panel for each loop."""
    loops = [*reports[0].loops]
    is_sweep = reports[0].workload != reports[-1].workload
    labels = dearest_first([one for report in reports for one in report.loops.values()])
    shown = labels[: MOST_LINES if is_sweep else MOST_BARS]
    height = 5 if is_sweep else 2 + len(shown) * (0.1 + 0.2 * len(reports))
    with rc_context(_STYLE):
        figure = Figure((5 + 4 * len(loops), height), layout="constrained")
        panels = figure.subplots(1, len(loops), sharex=True, sharey=True, squeeze=False)[0]
        for panel, loop in zip(panels, loops, strict=True):
            panel.set_title(loop)
            keys = (_lines if is_sweep else _bars)(panel, reports, loop, shown)
        title = " and ".join(dict.fromkeys(one_line(report.agent) for report in reports))
        if len(shown) < len(labels):
            title += f": the {len(shown)} dearest of {len(labels)} hooks"
        figure.suptitle(title)
        figure.legend(keys.values(), keys, loc="outside lower center", ncols=2 if is_sweep else 4)
        figure.savefig(path, dpi=150)


def _bars(panel: Any, reports: Sequence[Report], loop: str, labels: list[str]) -> dict[str, Any]:
    keys, thickness = {}, 0.8 / len(reports)
    for n, report in enumerate(reports):
        hooks = report.loops[loop].hooks
        rows = [row for row, label in enumerate(labels) if label in hooks]
        costs = [hooks[labels[row]] for row in rows]
        places = [row - 0.4 + (n + 0.5) * thickness for row in rows]
        cpu = [cost.mean.us for cost in costs]
        name = f"CPU, {one_line(report.agent)}" if len(reports) > 1 else "CPU"
        keys[name] = panel.barh(places, cpu, thickness, color=_COLOURS[n])
        blocked = [cost.blocked.us for cost in costs]
        ends = panel.barh(places, blocked, thickness, left=cpu, color="#d55e00")
        texts = [f"{cost.held:,.0f}  (p99 {cost.p99:,.0f})" for cost in costs]
        panel.bar_label(ends, texts, padding=3, fontsize=8)
    panel.set_yticks(range(len(labels)), [one_line(label, 50) for label in labels])
    panel.set(xlabel="mean microseconds per run", ylim=(max(1, len(labels)) - 0.5, -0.5))
    measured = [one for report in reports for one in report.loops.values()]
    longest = max((cost.held for one in measured for cost in one.hooks.values()), default=0)
    panel.set_xlim(0, 1.45 * longest or 1)  # This leaves room for the text after the longest bar.
    panel.grid(axis="x")
    return keys | {"blocked": ends}


def _lines(panel: Any, reports: Sequence[Report], loop: str, labels: list[str]) -> dict[str, Any]:
    keys = {}
    for label in labels:
        found = [one for one in reports if label in one.loops[loop].hooks]
        lengths = [one.workload.history for one in found]
        costs = [one.loops[loop].hooks[label].held for one in found]
        (keys[one_line(label, 50)],) = panel.plot(lengths, costs, marker="o")
    panel.set(xlabel="messages of history", ylabel="mean microseconds per run, CPU and blocked")
    panel.label_outer()
    panel.grid()
    return keys
