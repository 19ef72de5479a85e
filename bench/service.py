"""The whole service, beside LangChain with LangServe and its SQLite checkpointer.

A turn is streamed, guarded and durable, from an HTTP client to an HTTP provider and back. Each
server is a child process on 127.0.0.1, held to one core, and only its own CPU time is counted.
It needs Linux.
"""

import argparse
import asyncio
import itertools
import json
import math
import re
import resource
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack

import aiohttp
import uvloop

from _common import print_table, provider, report, server
from peers.services import SERVICES, serve
from peers.work import GAP, paced_prompt, prose

CLIENTS, DELTAS = 20, 50
RAMP, STREAM_SECONDS, LONGEST_DELAY = 2.0, 4.0, 0.05
STAMP = re.compile(rb'"at(\d+) ')
THREADS = itertools.count()


def post(http, url, thread, prompt):
    message = {"role": "user", "content": f"{prompt} Write to ada@example.com."}
    config = {"configurable": {"thread_id": str(thread)}}
    return http.post(f"{url}/a/stream", json={"input": {"messages": [message]}, "config": config})


async def cpu(http, url):
    async with http.get(f"{url}/cpu") as response:
        return await response.json()


async def cpu_per_turn(http, url):
    """Each client has two turns on a new thread. The provider checks that the first was kept."""

    async def client(place):
        await asyncio.sleep(DELTAS * GAP * place / CLIENTS + GAP * place / CLIENTS)
        thread = next(THREADS)
        for earlier in range(2):
            async with post(http, url, thread, paced_prompt("tool", DELTAS, earlier)) as response:
                lines = (await response.text()).splitlines()
            chunks = [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
            assert "".join(chunk.get("content", "") for chunk in chunks) == prose(DELTAS), lines

    before = await cpu(http, url)
    await asyncio.gather(*map(client, range(CLIENTS)))
    return (await cpu(http, url) - before) / (2 * CLIENTS)


async def added_delay(http, url, streams):
    """The p99 of the seconds from when a delta is due at the provider until the client has it."""
    deltas, delays = round(STREAM_SECONDS / GAP), []

    async def client(place):
        await asyncio.sleep(RAMP * place / streams)
        async with post(http, url, next(THREADS), paced_prompt("stamps", deltas)) as response:
            rest = b""
            async for data in response.content.iter_any():
                lines, _, rest = (rest + data).rpartition(b"\n")
                now = time.monotonic()
                delays.extend(now - int(stamp) / 1e6 for stamp in STAMP.findall(lines))

    await asyncio.gather(*map(client, range(streams)))
    assert len(delays) == streams * deltas, "deltas were lost"
    return statistics.quantiles(delays, n=100)[-1]


async def most_streams(http, name, url, turn_seconds, trials):
    """Bisect around the number at which such turns would fill the core."""
    guess = DELTAS * GAP / turn_seconds
    low, high, held = guess / 4, guess * 16, ("none of those tried", "–")
    for _ in range(trials):
        streams = math.ceil(math.sqrt(low * high))
        delay = await added_delay(http, url, streams)
        print(f"{name}: {streams} streams, p99 {delay * 1e3:.0f} ms", file=sys.stderr)
        if delay < LONGEST_DELAY:
            low, held = streams, (str(streams), f"{delay * 1e3:.0f}")
        else:
            high = streams
    return held


async def measure(urls, options):
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=90)
    async with aiohttp.ClientSession(
        connector=connector, timeout=timeout, raise_for_status=True
    ) as http:
        samples = {name: [] for name in urls}
        for _ in range(options.rounds + 1):  # The first round warms up.
            for name, url in urls.items():
                samples[name].append(await cpu_per_turn(http, url))
        turns = {name: statistics.median(values[1:]) for name, values in samples.items()}
        lines = [["CPU for a turn, ms", *(f"{turn * 1e3:.1f}" for turn in turns.values())]]
        if options.trials:
            held = [
                await most_streams(http, name, url, turns[name], options.trials)
                if name != "relay"
                else ("–", "–")
                for name, url in urls.items()
            ]
            streams, delays = zip(*held, strict=True)
            lines += [["streams on one core", *streams], ["their p99 added delay, ms", *delays]]
    print_table(["", *urls], *lines)
    if not {"enfold", "langchain"} <= turns.keys():
        return True
    share = turns["enfold"] / turns["langchain"]
    return report(f"the whole service: {share:.3f} of LangChain's; target 0.1", share <= 0.1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SERVICES, default=[*SERVICES])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trials", type=int, default=6, help="to find the most streams; 0 skips")
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return uvloop.run(serve(*options.child))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        model = f"http://127.0.0.1:{stack.enter_context(provider())}/paced"
        urls = {
            name: stack.enter_context(
                server(sys.executable, __file__, "--child", name, model, f"{folder}/{name}.db")
            )
            for name in options.only
        }
        return 0 if uvloop.run(measure(urls, options)) else 1


if __name__ == "__main__":
    sys.exit(main())
