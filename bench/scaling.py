"""How time and memory grow with ten times the layers, tools, history or concurrency.

The sizes take turns. The ratio of CPU times is the median over the rounds, and memory is
tracemalloc's peak over one turn. Concurrent runs are started in two kinds of task. For each,
tasks that only wait show what the loop and the garbage collector make of the step by themselves.
"""

import argparse
import asyncio
import gc
import statistics
import tracemalloc
from contextlib import asynccontextmanager
from functools import partial

import anyio
import trio

from _common import cpu_per_call
from peers.on_enfold import build
from peers.work import Work

RUN_COUNTS = (100, 1000, 10_000)


async def in_native_tasks(run, size):
    if not trio.lowlevel.in_trio_task():
        await asyncio.gather(*(run() for _ in range(size)))
        return
    async with trio.open_nursery() as nursery:
        for _ in range(size):
            nursery.start_soon(run)


async def in_anyio_tasks(run, size):
    async with anyio.create_task_group() as group:
        for _ in range(size):
            group.start_soon(run)


@asynccontextmanager
async def one_run(option, size):
    work = Work(**{option: size})
    async with build(work) as run:
        work.check(await run())
        yield run


@asynccontextmanager
async def many_runs(spawn, size):
    async with one_run("tools", 1) as run:
        yield partial(spawn, run, size)


@asynccontextmanager
async def many_waits(spawn, size):
    async def wait():
        await anyio.lowlevel.checkpoint()
        await anyio.lowlevel.checkpoint()

    yield partial(spawn, wait, size)


# What grows, how it is set up, and the sizes.
CASES = [
    ("layers", partial(one_run, "layers"), (10, 100, 1000)),
    ("tools", partial(one_run, "tools"), (8, 80, 800)),
    ("history", partial(one_run, "history"), (100, 1000, 10_000)),
    ("runs in the loop's own tasks", partial(many_runs, in_native_tasks), RUN_COUNTS),
    ("waits in the loop's own tasks", partial(many_waits, in_native_tasks), RUN_COUNTS),
    ("runs in anyio's tasks", partial(many_runs, in_anyio_tasks), RUN_COUNTS),
    ("waits in anyio's tasks", partial(many_waits, in_anyio_tasks), RUN_COUNTS),
]


async def peak_memory(run):
    gc.collect()
    tracemalloc.start()
    await run()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


async def measure(loop, rounds, name, set_up, sizes):
    # A full collection comes once in several groups of 1,000 runs, so a turn must span many.
    seconds = 0.7 if name.endswith("tasks") else 0.05
    async with set_up(sizes[0]) as few, set_up(sizes[1]) as more, set_up(sizes[2]) as most:
        runs = few, more, most
        times = [[await cpu_per_call(run, seconds) for run in runs] for _ in range(rounds)]
        peaks = [await peak_memory(run) for run in runs]
    for n in (1, 2):
        cpu = statistics.median(round[n] / round[n - 1] for round in times)
        memory = peaks[n] / peaks[n - 1]
        step = f"{loop}, {sizes[n - 1]} to {sizes[n]} {name}"
        print(f"{step}: {cpu:.1f}x the time, {memory:.1f}x the memory")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    rounds = parser.parse_args().rounds
    for loop in ("asyncio", "trio"):
        for case in CASES:
            anyio.run(measure, loop, rounds, *case, backend=loop)


if __name__ == "__main__":
    main()
