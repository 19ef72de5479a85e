"""Ten times the layers, tools, history or concurrency: at most 12 times the time and memory.

Time is the CPU time of the best round, and memory is tracemalloc's peak over one run.
"""

import argparse
import gc
import sys
import time
import tracemalloc

import anyio

from _common import report
from peers.on_enfold import build
from peers.work import Work

# What grows, and the sizes.
CASES = {
    "layers": (10, 100, 1000),
    "tools": (8, 80, 800),
    "history": (100, 1000, 10_000),
    "concurrency": (100, 1000, 10_000),
}


async def measure(name, size, seconds):
    work = Work() if name == "concurrency" else Work(**{name: size})
    async with build(work) as run:
        work.check(await run())

        async def together():
            async with anyio.create_task_group() as group:
                for _ in range(size):
                    group.start_soon(run)

        once = together if name == "concurrency" else run
        times = []
        while sum(times) < seconds or len(times) < 3:
            start = time.process_time()
            await once()
            times.append(time.process_time() - start)
        gc.collect()
        tracemalloc.start()
        await once()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return min(times), peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.5, help="of CPU for each figure")
    seconds = parser.parse_args().seconds
    verdicts = []
    for loop in ("asyncio", "trio"):
        for name, sizes in CASES.items():
            found = [anyio.run(measure, name, size, seconds, backend=loop) for size in sizes]
            for n in (1, 2):
                cpu, memory = (found[n][i] / found[n - 1][i] for i in (0, 1))
                claim = f"{loop}, {name} {sizes[n - 1]} to {sizes[n]}: {cpu:.1f}x the time, "
                verdicts.append(report(f"{claim}{memory:.1f}x the memory", max(cpu, memory) <= 12))
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())
