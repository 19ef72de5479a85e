"""Measure one runtime in this process: `python -m peers.measure NAME LOOP PORT SECONDS ROW...`."""

import gc
import importlib
import json
import sys
import time
import tracemalloc

import anyio

from _common import cpu_per_call

from .rows import ROWS
from .work import ANSWER, Work

IN_FLIGHT = 1000


async def per_run(run, work, seconds):
    await cpu_per_call(run, seconds / 4)
    return await cpu_per_call(run, seconds) / (work.deltas or 1)


async def parked(run, work, seconds):
    work.gate, work.model_calls = anyio.Event(), 0
    gc.collect()
    tracemalloc.start()
    async with anyio.create_task_group() as group:
        for _ in range(IN_FLIGHT):
            group.start_soon(run)
        while work.model_calls < IN_FLIGHT:
            await anyio.sleep(0.01)
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        work.gate.set()
    return held / IN_FLIGHT


async def in_flight(run, work, seconds):
    async def client(runs):
        for _ in range(runs):
            assert await run() == ANSWER

    for runs in (1, 2):  # the first round opens the connections
        start = time.process_time()
        async with anyio.create_task_group() as group:
            for _ in range(IN_FLIGHT):
                group.start_soon(client, runs)
    return (time.process_time() - start) / (IN_FLIGHT * runs)


METHODS = {"parked": parked, "in_flight": in_flight}


async def measure(peer, name, port, seconds):
    row = ROWS[name]
    if lacking := [peer.LACKS[option] for option in row.work if option in peer.LACKS]:
        return lacking[0]
    work = Work(**row.work)
    if row.latency_ms is not None:
        work.url = f"http://127.0.0.1:{port}/{row.latency_ms}/{work.deltas}/{work.history}"
    with anyio.fail_after(240):
        async with peer.build(work) as run:
            work.check(await run())
            gc.collect()
            return await METHODS.get(name, per_run)(run, work, seconds)


if __name__ == "__main__":
    name, loop, port, seconds, *rows = sys.argv[1:]
    peer = importlib.import_module(f"peers.on_{name}")
    figures = {
        row: anyio.run(measure, peer, row, port, float(seconds), backend=loop) for row in rows
    }
    print(json.dumps(figures))
