"""enfold beside other agent runtimes, on the same work, in one run. Writes JSON and charts.

Each runtime is measured in processes of its own, taking turns; a figure is the median over the
rounds. Times are CPU time. Telemetry is off, and all traffic stays on loopback.
"""

import argparse
import json
import os
import platform
import statistics
import sys
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

from _common import child, provider, report
from peers.rows import ROWS, SCALES, TARGETS

HERE = Path(__file__).parent
PEERS = {
    "agent_framework": "agent-framework-core",
    "agno": "agno",
    "langchain": "langchain",
    "openai_agents": "openai-agents",
    "pydantic_ai": "pydantic-ai-slim",
}
COLUMNS = ["enfold", "enfold_trio", *PEERS, "aiohttp"]

MODULES = {"openai_agents": "agents"}
START_UP = {
    "import": "import {module}",
    "build": """
from peers.on_{name} import build
from peers.work import Work
try:
    build(Work()).__aenter__().send(None)
except (StopIteration, RuntimeError):  # built; or built, and now in need of an event loop
    pass
""",
}
TIMED = "import time; start = time.process_time()\n{}\nprint(time.process_time() - start)"


def measure(column, rows, port, seconds):
    name, loop = ("enfold", "trio") if column == "enfold_trio" else (column, "asyncio")
    if column == "aiohttp":
        rows = [row for row in rows if row == "in_flight"]
    timed = [row for row in rows if row not in START_UP]
    figures = child("-m", "peers.measure", name, loop, port, seconds, *timed, cwd=HERE, timeout=900)
    for row in rows:
        if row in START_UP and loop == "asyncio":
            code = START_UP[row].format(name=name, module=MODULES.get(name, name))
            figures[row] = child("-c", TIMED.format(code), cwd=HERE)
    return figures


def collect(options):
    samples, notes = defaultdict(lambda: defaultdict(list)), {}
    with provider() as port:
        for round in range(options.rounds):
            for column in options.only:
                print(f"round {round + 1}: {column}", file=sys.stderr, flush=True)
                for row, value in measure(column, options.rows, port, options.seconds).items():
                    if isinstance(value, str):
                        notes[column] = value
                    else:
                        samples[row][column].append(value * SCALES[ROWS[row].unit])
    return {
        "machine": f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "versions": {name: version(PEERS[name]) for name in options.only if name in PEERS},
        "lacks": notes,
        "samples": samples,
        "medians": {
            row: {column: statistics.median(values) for column, values in samples[row].items()}
            for row in options.rows
        },
    }


def print_table(results, columns):
    print("| |", " | ".join(column.replace("_", "-") for column in columns), "|")
    print("| --- " * (len(columns) + 1) + "|")
    for name, figures in results["medians"].items():
        values = [figures.get(column) for column in columns]
        cells = [f"{v:,.{0 if v >= 100 else 1}f}" if v is not None else "–" for v in values]
        print(f"| {ROWS[name].title}, {ROWS[name].unit} |", " | ".join(cells), "|")
    for column, note in results["lacks"].items():
        print(f"{column}: {note}")


def judge(medians):
    best = {
        row: min(peers)
        for row, figures in medians.items()
        if (peers := [(value, name) for name, value in figures.items() if name in PEERS])
    }
    verdicts = []
    for row, rival, most in TARGETS:
        figures = medians.get(row, {})
        name = best[row][1] if rival == "the best peer" and row in best else rival
        if "enfold" in figures and name in figures:
            share = figures["enfold"] / figures[name]
            claim = f"{ROWS[row].title}: {share:.4f} of {name}; target {most:.4f} of {rival}"
            verdicts.append(report(claim, share <= most))
    for row, (value, name) in best.items():
        for column in ("enfold", "enfold_trio"):
            if medians[row].get(column, 0) > value:
                print(f"LOST   {ROWS[row].title}: {name} beats {column}")
    return all(verdicts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=COLUMNS, default=COLUMNS)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=[*ROWS])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.5, help="of CPU for each figure")
    parser.add_argument("--out", type=Path, default=HERE / "out")
    options = parser.parse_args()
    results = collect(options)
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "compare.json").write_text(json.dumps(results, indent=1))
    print_table(results, options.only)
    from peers.charts import draw

    draw(results["medians"], options.out)
    return 0 if judge(results["medians"]) else 1


if __name__ == "__main__":
    sys.exit(main())
