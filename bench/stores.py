"""What durable threads cost, on SQLite: `python bench/stores.py [--peers PYTHON] [TARGET ...]`.

A turn is a 1 KB message and a 1 KB reply from a model that answers at once. The comparison needs
`langchain` and `langgraph-checkpoint-sqlite`, in this environment or in that of `--peers`.
The files go in the temporary folder, so set TMPDIR if that is not on a real disk.
"""

import argparse
import asyncio
import gc
import os
import random
import statistics
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _common import child, report

rng = random.Random(0)
TEXTS = ["".join(rng.choices(string.ascii_letters + " ", k=1024)) for _ in range(64)]
THREADS, TURNS, ROUNDS = 100, 5, 3


def text():
    return rng.choice(TEXTS)


def make_agent(store):
    from enfold import Agent
    from enfold.testing import FunctionModel

    async def reply(request):
        return text()

    return Agent(FunctionModel(reply), store=store)


async def size(folder, options):
    from enfold.stores import SQLiteStore

    async with make_agent(SQLiteStore(folder / "threads.db")) as agent:
        for _ in range(200):
            await agent.run(text(), thread_id="t")
        assert len(await agent.history("t")) == 400
    used = sum(file.stat().st_size for file in folder.iterdir()) / 1000
    return report(f"200 turns (410 KB of text) take {used:.0f} KB; target under 600", used < 600)


async def growth(folder, options):
    from enfold.stores import SQLiteStore

    class TimedStore(SQLiteStore):
        spent = 0.0

        async def timed(self, call):
            start = time.perf_counter()
            result = await call
            self.spent += time.perf_counter() - start
            return result

        async def acquire(self, lease):
            return await self.timed(super().acquire(lease))

        async def append(self, *args, **options):
            await self.timed(super().append(*args, **options))

        async def release(self, lease):
            await self.timed(super().release(lease))

    async def turn(agent, thread_id):
        store.spent, start = 0.0, time.perf_counter()
        await agent.run(text(), thread_id=thread_id)
        return store.spent * 1000, (time.perf_counter() - start) * 1000

    store, early, late = TimedStore(folder / "threads.db"), [], []
    async with make_agent(store) as agent:
        for thread_id in ["long"] * 1999 + [f"short {n}" for n in range(5)] * 14:
            await turn(agent, thread_id)
        for number in range(55):  # in alternation, so that the disk's moods fall on both
            early.append(await turn(agent, f"short {number % 5}"))
            late.append(await turn(agent, "long"))
    async with make_agent(store := TimedStore(store.path)) as agent:
        _, cold = await turn(agent, "long")
    (store_20, all_20), (store_2000, all_2000) = (
        map(statistics.median, zip(*turns, strict=True)) for turns in (early, late)
    )
    met = report(
        f"store time is {store_20:.2f} ms at turn 20 and {store_2000:.2f} ms at turn 2,000: "
        f"{store_2000 / store_20:.2f}x; target within 1.5x",
        store_2000 <= 1.5 * store_20,
    )
    print(f"       the whole turn: {all_20:.2f} and {all_2000:.2f} ms; ", end="")
    print(f"{cold:.0f} ms for an agent that first has to load the long thread")
    return met


async def turns_per_second(turn):
    async def conversation(thread_id, turns):
        for _ in range(turns):
            messages = await turn(thread_id)
        assert len(messages) == 2 * turns

    await conversation("warm-up", 3)
    start = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for number in range(THREADS):
            group.create_task(conversation(str(number), TURNS))
    return THREADS * TURNS / (time.perf_counter() - start)


async def enfold_rate(path):
    from enfold.stores import SQLiteStore

    async def turn(thread_id):
        return (await agent.run(text(), thread_id=thread_id)).messages

    async with make_agent(SQLiteStore(path)) as agent:
        return await turns_per_second(turn)


async def langchain_rate(path, durability):
    from langchain.agents import create_agent
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    class Model(BaseChatModel):
        _llm_type = "instant"

        def _generate(self, *args, **kwargs):
            return ChatResult(generations=[ChatGeneration(message=AIMessage(text()))])

        async def _agenerate(self, *args, **kwargs):
            return self._generate()

    async def turn(thread_id):
        config = {"configurable": {"thread_id": thread_id}}
        state = await agent.ainvoke({"messages": [("user", text())]}, config, durability=durability)
        return state["messages"]

    async with AsyncSqliteSaver.from_conn_string(str(path)) as saver:
        await saver.setup()  # turns WAL on
        await saver.conn.execute("PRAGMA synchronous = FULL")
        agent = create_agent(Model(), checkpointer=saver)
        return await turns_per_second(turn)


async def throughput(folder, options):
    def peer(path, durability):
        return child(__file__, "--langchain", path, durability, python=options.peers)

    probe = [options.peers, "-c", "import langchain, langgraph.checkpoint.sqlite"]
    if subprocess.run(probe, capture_output=True).returncode:
        print("not run: the comparison needs langchain and langgraph-checkpoint-sqlite (--peers)")
        return False
    rounds = [
        (
            await enfold_rate(folder / f"enfold{number}.db"),
            peer(folder / f"sync{number}.db", "sync"),
            peer(folder / f"exit{number}.db", "exit"),
        )
        for number in range(ROUNDS)
    ]
    ours, theirs, at_exit = map(statistics.median, zip(*rounds, strict=True))
    met = report(
        f"{THREADS} concurrent threads, every step synced: {ours:.0f} turns/s, LangChain "
        f"{theirs:.0f}: {ours / theirs:.1f}x; target 10x",
        ours >= 10 * theirs,
    )
    print(f"       LangChain saving only at a turn's end: {at_exit:.0f}: {ours / at_exit:.1f}x")
    return met


async def memory(folder, options):
    from enfold.actors import Actors
    from enfold.stores import SQLiteStore

    async def visit(numbers):
        for number in numbers:
            await actors.ask(str(number), text())

    async def resident_after(start, stop):
        numbers = iter(range(start, stop))
        async with asyncio.TaskGroup() as group:
            for _ in range(THREADS):
                group.create_task(visit(numbers))
        gc.collect()
        return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) / 1024

    async with Actors(make_agent(SQLiteStore(folder / "threads.db"))) as actors:
        early = await resident_after(0, 20_000)
        late = await resident_after(20_000, 100_000)
    return report(
        f"resident memory is {early:.1f} MiB after 20,000 threads and {late:.1f} MiB after "
        f"100,000: {late / early:.2f}x; target flat (within 1.1x)",
        late <= 1.1 * early,
    )


# Memory comes first, so that no room freed by another target can hide its growth.
TARGETS = {target.__name__: target for target in (memory, size, growth, throughput)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--peers", default=sys.executable, help="a Python that has LangChain")
    parser.add_argument("--langchain", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.langchain:
        print(asyncio.run(langchain_rate(*options.langchain)))
        return 0
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"no such target: {', '.join(sorted(unknown))}")
    results = []
    for name in options.targets or TARGETS:
        with tempfile.TemporaryDirectory() as folder:
            results.append(asyncio.run(TARGETS[name](Path(folder), options)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
