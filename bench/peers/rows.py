"""What is compared, and the targets."""

from typing import NamedTuple


class Row(NamedTuple):
    title: str
    work: dict
    latency_ms: int | None = None  # set for the rows that go over HTTP
    unit: str = "µs"


SCALES = {"µs": 1e6, "ms": 1e3, "KiB": 1 / 1024}

ROWS = {
    "bare": Row("reference run", {}),
    "layers_1": Row("1 layer", {"layers": 1}),
    "layers_10": Row("10 layers", {"layers": 10}),
    "layers_100": Row("100 layers", {"layers": 100}),
    "nodes": Row("10 pairs of node hooks", {"nodes": 10}),
    "tools": Row("8 parallel tools", {"tools": 8}),
    "stack": Row("production stack", {"stack": True}),
    "delta": Row("streamed delta", {"tools": 0, "deltas": 1000}),
    "delta_http": Row("streamed delta, HTTP", {"tools": 0, "deltas": 1000}, 0),
    "history": Row("1,000-message history, HTTP", {"history": 1000}, 0),
    "in_flight": Row("1,000 in flight, HTTP", {}, 500),
    "parked": Row("parked run", {}, unit="KiB"),
    "import": Row("import the package", {}, unit="ms"),
    "build": Row("import and build an agent", {}, unit="ms"),
}

# The row, what enfold is set against, and the most that enfold's share of that may be.
TARGETS = [
    ("bare", "the best peer", 1 / 10),
    ("bare", "agent_framework", 1 / 6),
    ("layers_10", "the best peer", 1 / 6),
    ("layers_10", "langchain", 1 / 100),
    ("delta", "the best peer", 1 / 5),
    ("delta_http", "the best peer", 1 / 5),
    ("history", "the best peer", 1 / 5),
    ("in_flight", "the best peer", 1 / 4),
    ("in_flight", "aiohttp", 1.5),
    ("parked", "the best peer", 1 / 2),
    ("import", "agent_framework", 1 / 5),
]
