"""Batches: memory and rate at a million rows, runs in flight, and kills."""

import argparse
import io
import json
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

import anyio

from _common import child, report
from enfold import Agent
from enfold.testing import FunctionModel

HERE = Path(__file__).resolve()


async def answer(request):
    """The input says what a row costs: `wait SECONDS`, or nothing."""
    text = request.messages[-1].text
    kind, amount, *_ = text.split()
    if kind == "wait":
        await anyio.sleep(float(amount))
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


PARTS = {
    "memory": partial(memory, way="library"),
    "command": partial(memory, way="command"),
    "in-flight": in_flight,
    "kills": kills,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--in-flight", type=int, default=50_000)
    parser.add_argument("--kill-rows", type=int, default=20_000)
    parser.add_argument("--kills", type=int, default=20)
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
