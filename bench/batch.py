"""Batches: memory and rate at a million rows, runs in flight, kills, and Dask workers."""

import argparse
import io
import json
import math
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import anyio

from _common import child, report
from enfold import Agent
from enfold.testing import FunctionModel

HERE = Path(__file__).resolve()


async def answer(request):
    """The input says what a row costs: `wait SECONDS`, `work STEPS`, or nothing."""
    text = request.messages[-1].text
    kind, amount, *_ = text.split()
    if kind == "wait":
        await anyio.sleep(float(amount))
    elif kind == "work":
        began, used = time.monotonic(), time.thread_time()
        sum(n * n for n in range(int(amount)))
        return f"{text} {os.getpid()} {began} {time.thread_time() - used}"
    return text


agent = Agent(FunctionModel(answer))


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def write_rows(path, count, words):
    with open(path, "w") as file:
        file.writelines(f'{{"id":"r{n}","input":"{words} {n}"}}\n' for n in range(count))


def command(folder, *options):
    return ["batch", f"{HERE}:agent", f"{folder}/in.jsonl", "-o", f"{folder}/out.jsonl", *options]


async def flow(rows):
    right = 0
    async with agent.batch((f"say {n}" for n in range(rows)), concurrency=100) as items:
        async for item in items:
            right += item.result.output == f"say {item.index}"
    return right


def measure_flow(way, rows, loop):
    with tempfile.TemporaryDirectory() as folder:
        if way == "command":
            from enfold_cli import main

            write_rows(f"{folder}/in.jsonl", rows, "say")
        start = time.perf_counter()
        if way == "command":
            with redirect_stderr(io.StringIO()) as said:
                code = main(command(folder, "--concurrency", "100", "--loop", loop))
            assert code == 0, said.getvalue()
        else:
            assert anyio.run(flow, rows, backend=loop) == rows
        seconds = time.perf_counter() - start
        if way == "command":
            with open(f"{folder}/out.jsonl") as file:
                assert sum(1 for _ in file) == rows
    return {"rate": rows / seconds, "mib": peak_mib()}


def memory(args, way):
    small, large = (
        child(HERE, "--child", "flow", way, rows, args.loop)
        for rows in (args.rows // 10, args.rows)
    )
    sizes = f"{way}, {args.rows:,} rows against {args.rows // 10:,}"
    grew, pace = large["mib"] / small["mib"], large["rate"] / small["rate"]
    return [
        report(
            f"{sizes}: {large['mib']:.1f} and {small['mib']:.1f} MiB, {grew:.2f}x (at most 1.2x)",
            grew <= 1.2,
        ),
        report(
            f"{sizes}: {large['rate']:,.0f} and {small['rate']:,.0f} rows/s, {pace:.2f}x "
            "(the same: at least 0.9x)",
            pace >= 0.9,
        ),
    ]


async def crowd(count):
    """No model call returns until all have begun."""
    waiting, everyone = 0, anyio.Event()

    async def meet(request):
        nonlocal waiting
        waiting += 1
        if waiting == count:
            everyone.set()
        await everyone.wait()
        return "met"

    before, start, finished = peak_mib(), time.perf_counter(), 0
    with anyio.move_on_after(60):
        async with Agent(FunctionModel(meet)).batch(["hi"] * count, concurrency=count) as items:
            async for item in items:
                finished += item.error is None
    kib = (peak_mib() - before) * 1024 / count
    return {"finished": finished, "kib": kib, "seconds": time.perf_counter() - start}


def in_flight(args):
    verdicts = []
    for loop in ("asyncio", "trio"):
        found = child(HERE, "--child", "crowd", args.in_flight, loop)
        claim = (
            f"{loop}: {found['finished']:,} runs in flight at once, {found['kib']:.1f} KiB each, "
            f"{found['seconds']:.1f} s (at least 50,000)"
        )
        verdicts.append(report(claim, found["finished"] >= 50_000))
    return verdicts


def kills(args):
    """Two kills in three fall while rows are running, and the rest during start-up or repair."""
    chance, rows, landed, midway = random.Random(args.seed), args.kill_rows, 0, 0
    with tempfile.TemporaryDirectory() as folder:
        write_rows(f"{folder}/in.jsonl", rows, "wait 0.02")
        output = Path(folder, "out.jsonl")
        output.touch()
        words = [sys.executable, "-m", "enfold_cli", *command(folder, "--concurrency", "50")]
        for number in range(args.kills):
            size = output.stat().st_size
            with subprocess.Popen(words, stderr=subprocess.DEVNULL) as process:
                deadline = time.monotonic() + 30
                while number % 3 != 2 and output.stat().st_size <= size:
                    assert process.poll() is None and time.monotonic() < deadline
                    time.sleep(0.005)
                time.sleep(chance.uniform(0, 1 if number % 3 == 2 else rows / 40_000))
                process.kill()
            landed += process.returncode == -signal.SIGKILL
            midway += output.stat().st_size > size
        subprocess.run(words, stderr=subprocess.DEVNULL, check=True, timeout=120)
        lines = map(json.loads, output.read_bytes().splitlines())
        seen = Counter((line["id"], line["output"]) for line in lines)
    lost, extra = differences(seen, ((f"r{n}", f"wait 0.02 {n}") for n in range(rows)))
    claim = (
        f"{rows:,} rows, killed {landed} times ({midway} after new results): {lost} lost, "
        f"{extra} duplicated or wrong (none, after {args.kills} kills)"
    )
    return [report(claim, landed == args.kills and not lost and not extra)]


def differences(seen, expected):
    expected = Counter(expected)
    return (expected - seen).total(), (seen - expected).total()


class Trial(NamedTuple):
    rate: float  # rows a second, from the start of the first row to the arrival of the last
    whole_rate: float  # the same, with the cluster's start and end
    cores: float  # CPU seconds that went to the rows' own work, each second
    seen: Counter


async def on_dask(rows, workers, kill_at=None):
    """Processes of one machine share `time.monotonic`, so a row can say when it began."""
    seen, start, first, work = Counter(), time.monotonic(), math.inf, 0.0
    inputs = (f"work 200000 {n}" for n in range(rows))
    with anyio.fail_after(120):
        async with agent.batch(inputs, workers=workers) as items:
            async for item in items:
                last = time.monotonic()
                *_, number, pid, began, used = item.result.output.split()
                first, work = min(first, float(began)), work + float(used)
                seen[item.index, int(number)] += 1
                if seen.total() == kill_at:
                    os.kill(int(pid), signal.SIGKILL)
    seconds, whole = last - first, time.monotonic() - start
    return Trial(rows / seconds, rows / whole, work / seconds, seen)


def dask(args):
    """A machine's speed drifts, which alone can put the ratio of two rates above 2.

    So the set-ups take turns and medians count, and the ratio is taken twice: of rows a second,
    and of the CPU time spent in rows each second, which no drift changes. Both must be met.
    """
    rows, run = args.dask_rows, partial(anyio.run, on_dask, backend=args.loop)
    trials = {None: [], 1: [], 2: []}
    for number in range(args.dask_rounds):
        for workers in reversed(trials) if number % 2 else trials:
            trials[workers].append(run(rows, workers))
    for workers, name in zip(trials, ("without Dask", "one worker", "two workers"), strict=True):
        each = (
            f"{one.rate:.0f} rows/s at {1000 * one.cores / one.rate:.1f} ms a row"
            for one in trials[workers]
        )
        cores = median(one.cores for one in trials[workers])
        print(f"{name}: {', '.join(each)}; {cores:.2f} cores spent in rows")
    rate, whole, cores = (
        median(
            getattr(two, figure) / getattr(one, figure)
            for one, two in zip(trials[1], trials[2], strict=True)
        )
        for figure in ("rate", "whole_rate", "cores")
    )
    speed = (
        f"{rows:,} CPU-bound rows: two workers reach {rate:.2f}x the rate of one, and "
        f"{cores:.2f}x its CPU time in rows (at least 1.7x); {whole:.2f}x with start-up"
    )
    rows //= 2
    lost, extra = differences(run(rows, 2, rows // 3).seen, ((n, n) for n in range(rows)))
    kill = f"{rows:,} rows with a worker killed: {lost} lost, {extra} duplicated or wrong (none)"
    return [report(speed, min(rate, cores) >= 1.7), report(kill, not lost and not extra)]


PARTS = {
    "memory": partial(memory, way="library"),
    "command": partial(memory, way="command"),
    "in-flight": in_flight,
    "kills": kills,
    "dask": dask,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--in-flight", type=int, default=50_000)
    parser.add_argument("--kill-rows", type=int, default=20_000)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--dask-rows", type=int, default=1000)
    parser.add_argument("--dask-rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--loop", choices=["asyncio", "trio"], default="asyncio")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    match args.child:
        case ["flow", way, rows, loop]:
            return print(json.dumps(measure_flow(way, int(rows), loop)))
        case ["crowd", count, loop]:
            return print(json.dumps(anyio.run(crowd, int(count), backend=loop)))
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()!r}")
    verdicts = [met for part in args.parts or PARTS for met in PARTS[part](args)]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
