"""Bar charts of the comparison, on linear scales."""

from matplotlib.figure import Figure

from .rows import ROWS

HEADLINE = ("bare", "layers_10", "in_flight", "parked")


def draw(medians, folder):
    _sheet({row: medians[row] for row in HEADLINE if row in medians}, folder / "headline.png")
    _sheet(medians, folder / "all.png")


def _sheet(medians, path):
    if not medians:
        return
    lines = (len(medians) + 1) // 2
    figure = Figure(figsize=(10, 2.3 * lines), layout="constrained")
    for place, (row, figures) in enumerate(medians.items(), 1):
        axes = figure.add_subplot(lines, 2, place)
        names = sorted(figures, key=figures.get, reverse=True)
        colours = ["#0b7a75" if name.startswith("enfold") else "#aab2b8" for name in names]
        labels = [name.replace("_trio", " (trio)").replace("_", "-") for name in names]
        bars = axes.barh(labels, [figures[name] for name in names], color=colours)
        axes.bar_label(bars, fmt=lambda value: f"{value:,.{0 if value >= 10 else 1}f}", padding=3)
        unit = ROWS[row].unit
        measure = "KiB of memory" if unit == "KiB" else f"{unit} of CPU"
        axes.set_title(f"{ROWS[row].title} ({measure})", loc="left", fontsize=11)
        axes.margins(x=0.16)
        axes.set_xticks([])
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
