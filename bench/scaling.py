"""Ten times the layers, tools, history or concurrency: at most 12 times the time and memory.

The sizes take turns. The ratio of CPU times is the median over the rounds, and memory is
tracemalloc's peak over one run. Tasks that only wait show what the event loop and the garbage
collector make of ten times the concurrency by themselves.
"""

import argparse
import gc
import statistics
import sys
import tracemalloc
from contextlib import AsyncExitStack
from functools import partial

import anyio

from _common import cpu_per_call, report
from peers.on_enfold import build
from peers.work import Work

FLOOR = "tasks that only wait"
# What grows, and the sizes.
CASES = {
    "layers": (10, 100, 1000),
    "tools": (8, 80, 800),
    "history": (100, 1000, 10_000),
    "concurrency": (100, 1000, 10_000),
    FLOOR: (100, 1000, 10_000),
}


async def only_wait():
    await anyio.lowlevel.checkpoint()
    await anyio.lowlevel.checkpoint()


async def together(run, size):
    async with anyio.create_task_group() as group:
        for _ in range(size):
            group.start_soon(run)


async def runner(stack, name, size):
    if name == FLOOR:
        return partial(together, only_wait, size)
    work = Work() if name == "concurrency" else Work(**{name: size})
    run = await stack.enter_async_context(build(work))
    work.check(await run())
    return partial(together, run, size) if name == "concurrency" else run


async def peak_memory(run):
    gc.collect()
    tracemalloc.start()
    await run()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


async def measure(loop, name, rounds):
    sizes = CASES[name]
    # A full collection comes once in several groups of 1,000 tasks, so a turn must span many.
    seconds = 1 if name in ("concurrency", FLOOR) else 0.05
    async with AsyncExitStack() as stack:
        runs = [await runner(stack, name, size) for size in sizes]
        times = [[await cpu_per_call(run, seconds) for run in runs] for _ in range(rounds)]
        peaks = [await peak_memory(run) for run in runs]
    verdicts = []
    for n in (1, 2):
        cpu = statistics.median(round[n] / round[n - 1] for round in times)
        memory = peaks[n] / peaks[n - 1]
        claim = f"{loop}, {name} {sizes[n - 1]} to {sizes[n]}: {cpu:.1f}x the time, "
        claim += f"{memory:.1f}x the memory"
        if name == FLOOR:
            print(f"       {claim}")
        else:
            verdicts.append(report(claim, max(cpu, memory) <= 12))
    return all(verdicts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    rounds = parser.parse_args().rounds
    loops = ("asyncio", "trio")
    met = [anyio.run(measure, loop, name, rounds, backend=loop) for loop in loops for name in CASES]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
