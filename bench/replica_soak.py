"""Three replicas on a real PostgreSQL keep the actors' promise while things go wrong.

Each keyed message is sent twice, to replicas picked at random. Some are timers, and some are
cancelled. Meanwhile replicas are killed, one is frozen for longer than its lease, and the database
is restarted. `--fault` breaks a mechanism on purpose, and the soak must then fail.
"""

import argparse
import asyncio
import contextlib
import random
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from _common import report
from _replica import Replica, make_agent
from enfold import EnfoldError
from enfold.actors import Actors, TurnCancelledError
from support.postgres import running_postgres

LEASE_TTL = 3.0
PER_THREAD = 25


class Soak:
    def __init__(self, server, folder, options):
        self.server, self.options, self.random = server, options, random.Random(options.seed)
        self.effects = folder / "effects"
        self.settings = {"location": server.fresh_dsn(), "lease_ttl": LEASE_TTL}
        self.replicas, self.mishaps = [], Counter()
        self.sent = defaultdict(list)  # by thread, in order
        self.receipts, self.due, self.cancelled = defaultdict(set), {}, set()

    async def start(self):
        settings = self.settings | {"effects": str(self.effects)}
        self.replicas.append(await Replica(settings, {}, self.options.fault).__aenter__())

    async def call(self, *arguments, **options):
        """Try replicas until one answers, as a client behind a load balancer does."""
        while True:
            with contextlib.suppress(ConnectionError, TimeoutError):
                async with asyncio.timeout(2):
                    return (await self.random.choice(self.replicas).call(*arguments, **options))[0]
            await asyncio.sleep(0.1)

    async def talk(self, thread_id):
        for number in range(PER_THREAD):
            text, options = f"{thread_id}/{number}", {}
            if self.random.random() < 0.05:
                options["at"] = self.due[text] = time.time() + self.random.uniform(1, 5)
            twice = [self.call("tell", thread_id, text, key=text, **options) for _ in range(2)]
            ids = await asyncio.gather(*twice)
            self.receipts[text].update(ids)
            self.sent[thread_id].append(text)
            if self.random.random() < 0.02:
                self.cancelled.add(text)
                await self.call("cancel", thread_id, turn=ids[0])

    async def send(self):
        threads = iter(range(self.options.messages // PER_THREAD))

        async def client():
            for number in threads:
                await self.talk(f"t{number}")

        await asyncio.gather(*(client() for _ in range(40)))

    async def make_trouble(self):
        """Spread the mishaps over the sending, however fast that goes."""
        plan = ["kill -9"] * 12 + ["SIGSTOP", "restart of the database"]
        self.random.shuffle(plan)
        for number, mishap in enumerate(plan, 1):
            while len(self.receipts) < self.options.messages * number / (len(plan) + 2):
                await asyncio.sleep(0.02)
            replica = self.random.choice(self.replicas)
            if mishap == "kill -9":
                self.replicas.remove(replica)
                await replica.__aexit__()
                await self.start()
            elif mishap == "SIGSTOP":
                replica.process.send_signal(signal.SIGSTOP)
                await asyncio.sleep(2 * LEASE_TTL)
                replica.process.send_signal(signal.SIGCONT)
            else:
                await asyncio.to_thread(self.server.crash)
                await asyncio.to_thread(self.server.start)
            self.mishaps[mishap] += 1

    async def run(self):
        agent = make_agent(**self.settings)
        try:
            for _ in range(3):
                await self.start()
            async with asyncio.timeout(self.options.seconds):
                await asyncio.gather(self.send(), self.make_trouble())
                while await agent.threads.timers() or any(
                    one.status != "parked" for one in await agent.threads.mail()
                ):
                    await asyncio.sleep(0.5)
        finally:
            for replica in self.replicas:
                await replica.__aexit__()
        async with Actors(agent) as actors:
            return await self.check(actors)

    async def check(self, actors):
        problems, outcomes = Counter(), Counter()
        effects = Counter(self.effects.read_text().split())
        for thread_id, texts in self.sent.items():
            history = await actors.agent.history(thread_id)
            recorded = [one for one in history if one.role == "user"]
            times = Counter(one.text for one in recorded)
            in_order = [one.text for one in recorded if one.text not in self.due]
            problems["out of order"] += in_order != sorted(in_order, key=texts.index)
            for one in recorded:
                problems["early timer"] += one.created_at < self.due.get(one.text, 0) - 0.002
            for text in texts:
                outcome = await self.outcome(actors, text)
                outcomes[outcome] += 1
                is_excused = outcome == "cancelled" and text in self.cancelled
                problems["two receipts"] += len(self.receipts[text]) != 1
                problems["wrong outcome"] += not (outcome.startswith("answered") or is_excused)
                problems["recorded twice"] += times[text] > 1
                problems["lost"] += not (times[text] or is_excused)
                problems["tool repeated"] += effects[text] > 1
                problems["tool skipped"] += outcome == "answered" and not effects[text]
        return +problems, outcomes

    async def outcome(self, actors, text):
        try:
            result = await actors.result(min(self.receipts[text]))
        except TurnCancelledError:
            return "cancelled"
        except EnfoldError as error:
            return type(error).__name__
        if result.output != f"re: {text}":
            return "the answer to another message"
        return "answered, its tool cut off" if result.messages[-2].is_error else "answered"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=900, help="give up after this long")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fault", choices=["keys", "taking", "takeover", "order"])
    options, began = parser.parse_args(), time.monotonic()
    with running_postgres() as server, tempfile.TemporaryDirectory() as folder:
        soak = Soak(server, Path(folder), options)
        problems, outcomes = asyncio.run(soak.run())
    print(f"{len(soak.receipts)} messages and {len(soak.due)} of them timers, each sent twice")
    print(f"{len(soak.cancelled)} cancels, {dict(soak.mishaps)}, {time.monotonic() - began:.0f} s")
    print(f"outcomes: {dict(outcomes)}")
    claim = f"every message has exactly one outcome; problems: {dict(problems) or 'none'}"
    sys.exit(0 if report(claim, not problems) else 1)


if __name__ == "__main__":
    main()
