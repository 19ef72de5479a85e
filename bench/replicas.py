"""How soon one replica hears of another, and what an idle one costs, on both durable stores."""

import argparse
import asyncio
import random
import signal
import sys
import tempfile
import time

from _common import report
from _replica import Replica, make_agent
from enfold.actors import Actors
from support.postgres import running_postgres

LEASE_TTL = 4.0


def p99(seconds):
    return sorted(seconds)[len(seconds) * 99 // 100 - 1] * 1000


async def reach(settings, samples):
    """The sender's only slot is taken, so each of its messages has to run in the other replica."""
    messages, cancels = [], []
    async with Replica(settings, {"max_running": 1}) as sender:
        await sender.call("tell", "busy", "hold")
        await sender.time_of("began hold")
        async with Replica(settings) as runner:
            for number in range(samples):
                await asyncio.sleep(random.random() * 0.15)
                id, began = await sender.call("tell", f"t{number}", f"hold {number}")
                messages.append(await runner.time_of(f"began hold {number}") - began)
                await asyncio.sleep(random.random() * 0.15)
                _, began = await sender.call("cancel", f"t{number}", turn=id)
                cancels.append(await runner.time_of(f"stopped hold {number}") - began)
        await sender.call("cancel", "busy")
    return p99(messages), p99(cancels)


async def takeover(settings, how):
    """A frozen process is as silent as one on a machine that has gone."""
    settings = settings | {"lease_ttl": LEASE_TTL}
    async with Replica(settings) as first:
        await first.call("tell", "dying", "hold")
        await first.time_of("began hold")
        async with Replica(settings) as second:
            first.process.send_signal(how)
            died = time.time()
            seconds = await second.time_of("began hold") - died
            await second.call("cancel", "dying")
    return seconds


async def idle(settings, timers, seconds):
    async with Actors(make_agent(settings["location"])) as actors:
        numbers = iter(range(timers))

        async def set_timers():
            for number in numbers:
                await actors.tell(f"sleeper {number % 20_000}", "Follow up.", delay=86_400 + number)

        await asyncio.gather(*(set_timers() for _ in range(200)))
    async with Replica(settings) as replica:
        await asyncio.sleep(1)
        before, began = await replica.call("cpu")
        await asyncio.sleep(seconds)
        after, ended = await replica.call("cpu")
    return (after - before) / (ended - began)


async def measure(name, location, options):
    settings = {"location": location, "announce": True}
    share = await idle(settings, options.timers, 15)
    message, cancel = await reach(settings, options.samples)
    frozen, killed = [await takeover(settings, how) for how in (signal.SIGSTOP, signal.SIGKILL)]
    return [
        report(f"{name}: idle with {options.timers:,} timers, {share:.2%} of a core", share < 0.01),
        report(f"{name}: a message reaches a replica in {message:.0f} ms at p99", message <= 250),
        report(f"{name}: a cancel reaches a replica in {cancel:.0f} ms at p99", cancel <= 250),
        report(
            f"{name}: with lease_ttl={LEASE_TTL:g}, a turn goes on {frozen:.2f} s after its host "
            f"fell silent, and {killed:.2f} s after it was killed on this machine",
            max(frozen, killed) <= LEASE_TTL + 2,
        ),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--timers", type=int, default=100_000)
    options = parser.parse_args()
    with running_postgres() as server, tempfile.TemporaryDirectory() as folder:
        stores = {"SQLite": f"{folder}/threads.db", "PostgreSQL": server.fresh_dsn()}
        met = [asyncio.run(measure(name, where, options)) for name, where in stores.items()]
    sys.exit(0 if all(map(all, met)) else 1)


if __name__ == "__main__":
    main()
