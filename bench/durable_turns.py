"""The CPU time of a durable turn: `python bench/durable_turns.py [postgres] [dbos]`.

A turn is a model call, a tool call and a model call, on a thread of its own, and the model answers
at once. enfold's goes through `Actors.ask`, with its mail in the store. Each side has a process of
its own, whose CPU time is counted for all its threads. Sides take turns, and medians are compared.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import sqlite3
import statistics
import sys
import tempfile
import time
from pathlib import Path

from _common import child, report

PROMPT, ANSWER = "What is the weather in Oslo?", "It is sunny in Oslo."
ROUNDS, SECONDS = 3, 1.5


async def weather(city: str) -> str:
    """Get the weather in a city."""
    return "sunny"


@contextlib.asynccontextmanager
async def on_enfold(location):
    from enfold import Agent, AssistantMessage, ToolCall
    from enfold.actors import Actors
    from enfold.stores import open_store
    from enfold.testing import FunctionModel

    async def reply(request):
        if request.messages[-1].text == "sunny":
            return ANSWER
        return AssistantMessage("", [ToolCall("1", "weather", {"city": "Oslo"})])

    async def turn(name):
        return (await actors.ask(name, PROMPT)).output

    agent = Agent(FunctionModel(reply), tools=[weather], name="bench", store=open_store(location))
    async with Actors(agent) as actors:
        yield turn


@contextlib.asynccontextmanager
async def on_dbos(path):
    """The workflow is called directly, which costs less than a queue, and the file is in WAL."""
    from dbos import DBOS, SetWorkflowID
    from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.durable_exec.dbos import DBOSDurability
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.usage import RequestUsage

    async def reply(messages, info):
        done = messages[-1].parts[0].content == "sunny"
        part = TextPart(ANSWER) if done else ToolCallPart("weather", {"city": "Oslo"}, "1")
        # With usage given, FunctionModel does not spend time on estimating it.
        return ModelResponse([part], usage=RequestUsage(input_tokens=1))

    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
    settings = {"name": "bench", "log_level": "ERROR", "enable_otlp": False}
    DBOS(config={**settings, "system_database_url": f"sqlite:///{path}"})
    tools = [DBOS.step()(weather)]  # recorded, as enfold's tool calls are
    agent = Agent(FunctionModel(reply), tools=tools, name="bench", capabilities=[DBOSDurability()])

    @DBOS.workflow()
    async def workflow():
        return (await agent.run(PROMPT)).output

    async def turn(name):
        with SetWorkflowID(name):
            return await workflow()

    DBOS.launch()
    try:
        yield turn
        steps = await DBOS.list_workflow_steps_async("0")
        assert len(steps) >= 3, "the peer did not record its steps"
    finally:
        DBOS.destroy()


async def measure(side, location, at_once):
    """CPU seconds per turn, over about SECONDS of CPU time, after a warm-up."""
    names = itertools.count()

    async def keep_busy(until):
        turns = 0
        while not turns or time.process_time() < until:
            assert await turn(str(next(names))) == ANSWER
            turns += 1
        return turns

    async with {"enfold": on_enfold, "dbos": on_dbos}[side](location) as turn:
        for seconds in 0.3, SECONDS:
            start = time.process_time()
            counts = await asyncio.gather(*(keep_busy(start + seconds) for _ in range(at_once)))
            spent = time.process_time() - start
    return spent / sum(counts)


def medians(*sides):
    """Each side is its name, a function that gives a new store's location, and turns at once."""
    rounds = [
        [child(__file__, "--child", name, fresh(), at_once) for name, fresh, at_once in sides]
        for _ in range(ROUNDS)
    ]
    return [statistics.median(costs) for costs in zip(*rounds, strict=True)]


def against_postgres(new_file):
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.postgres import running_postgres

    with running_postgres() as server:
        sqlite, postgres = medians(("enfold", new_file, 200), ("enfold", server.fresh_dsn, 200))
    return report(
        f"200 turns at once cost the client {postgres * 1e6:,.0f} us each on PostgreSQL and "
        f"{sqlite * 1e6:,.0f} on SQLite: {postgres / sqlite:.2f}x (at most 2x)",
        postgres <= 2 * sqlite,
    )


def against_dbos(new_file):
    ours, *theirs = medians(("enfold", new_file, 20), ("dbos", new_file, 20), ("dbos", new_file, 1))
    best = min(theirs)
    return report(
        f"20 at once on SQLite, enfold makes {1 / ours:,.0f} turns per CPU-second; pydantic-ai on "
        f"DBOS {1 / theirs[0]:,.0f}, or {1 / theirs[1]:,.0f} one at a time: {best / ours:.1f}x its "
        "best (at least 15x)",
        best >= 15 * ours,
    )


def main():
    comparisons = {"postgres": against_postgres, "dbos": against_dbos}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="COMPARISON", help="postgres or dbos")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        side, location, at_once = args.child
        print(json.dumps(asyncio.run(measure(side, location, int(at_once)))))
        return 0
    if unknown := set(args.only) - set(comparisons):
        parser.error(f"there is no comparison {unknown.pop()!r}")
    with tempfile.TemporaryDirectory() as folder:
        files = (Path(folder, f"{number}.db") for number in itertools.count())
        met = [comparisons[name](lambda: next(files)) for name in args.only or comparisons]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
