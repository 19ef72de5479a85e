"""Ten times the layers, tools, history or concurrency: at most 12 times the time and memory.

The sizes take turns. The ratio of CPU times is the median over the rounds, and memory is
tracemalloc's peak over one run.
"""

import argparse
import gc
import statistics
import sys
import tracemalloc
from contextlib import AsyncExitStack

import anyio

from _common import cpu_per_call, report
from peers.on_enfold import build
from peers.work import Work

# What grows, and the sizes.
CASES = {
    "layers": (10, 100, 1000),
    "tools": (8, 80, 800),
    "history": (100, 1000, 10_000),
    "concurrency": (100, 1000, 10_000),
}


async def runner(stack, name, size):
    work = Work() if name == "concurrency" else Work(**{name: size})
    run = await stack.enter_async_context(build(work))
    work.check(await run())

    async def together():
        async with anyio.create_task_group() as group:
            for _ in range(size):
                group.start_soon(run)

    return together if name == "concurrency" else run


async def peak_memory(run):
    gc.collect()
    tracemalloc.start()
    await run()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


async def measure(loop, name, rounds):
    sizes = CASES[name]
    async with AsyncExitStack() as stack:
        runs = [await runner(stack, name, size) for size in sizes]
        times = [[await cpu_per_call(run, 0.05) for run in runs] for _ in range(rounds)]
        peaks = [await peak_memory(run) for run in runs]
    verdicts = []
    for n in (1, 2):
        cpu = statistics.median(round[n] / round[n - 1] for round in times)
        memory = peaks[n] / peaks[n - 1]
        claim = f"{loop}, {name} {sizes[n - 1]} to {sizes[n]}: {cpu:.1f}x the time, "
        verdicts.append(report(f"{claim}{memory:.1f}x the memory", max(cpu, memory) <= 12))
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
