"""A batch of CPU-bound rows on two Dask workers, against one. It needs two idle cores."""

import argparse
import math
import sys
import time
from statistics import median

import anyio

from _common import report
from enfold import Agent
from enfold.testing import FunctionModel

ROW_SECONDS = 0.01


async def work(request):
    """Spend a fixed CPU time, so that drift in the machine's speed does not change the ratio."""
    began, until = time.monotonic(), time.thread_time() + ROW_SECONDS
    while time.thread_time() < until:
        sum(n * n for n in range(1000))
    return str(began)


async def rates(rows, workers):
    """Rows a second from the start of the first row, and with the cluster's start and end."""
    start, first, indexes = time.monotonic(), math.inf, []
    with anyio.fail_after(120):
        async with Agent(FunctionModel(work)).batch(["row"] * rows, workers=workers) as items:
            async for item in items:
                # Processes of one machine share this clock.
                first, last = min(first, float(item.result.output)), time.monotonic()
                indexes.append(item.index)
    assert sorted(indexes) == [*range(rows)]
    return rows / (last - first), rows / (time.monotonic() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--loop", choices=["asyncio", "trio"], default="asyncio")
    args = parser.parse_args()
    ratios = []
    for number in range(args.rounds):
        order = (2, 1) if number % 2 else (1, 2)
        found = {n: anyio.run(rates, args.rows, n, backend=args.loop) for n in order}
        print(f"one worker {found[1][0]:.0f} rows/s, two {found[2][0]:.0f}")
        ratios.append([two / one for one, two in zip(found[1], found[2], strict=True)])
    ratio, whole = map(median, zip(*ratios, strict=True))
    claim = (
        f"{args.rows:,} rows of {1000 * ROW_SECONDS:g} ms: two workers reach {ratio:.2f}x the rate "
        f"of one (at least 1.7x); {whole:.2f}x with start-up"
    )
    return int(not report(claim, ratio >= 1.7))


if __name__ == "__main__":
    sys.exit(main())
