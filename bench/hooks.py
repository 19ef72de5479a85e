"""What one hook costs, for each kind, at depths 0, 1, 10 and 100, on asyncio and on trio.

The reference run is timed with that many hooks that only pass the call on. A hook's cost is the
added CPU time over the number of calls to hooks. The floor is found the same way: the model, or
the tool, steps that many bare async generators by hand. The depths take turns, and a figure is the
median over the rounds.
"""

import argparse
import statistics

import anyio

import enfold
from _common import cpu_per_call
from enfold import Agent, AssistantMessage, ToolCall
from enfold.testing import FunctionModel

DEPTHS = (1, 10, 100)
WORDS = 100


async def generator(request):
    yield request


async def handler(request, handler):
    return await handler(request)


def node(state, run):
    pass


async def async_node(state, run):
    pass


async def transform(deltas, run):
    async for delta in deltas:
        yield delta


# The hook, its form, and how often one run calls it.
MODEL_FLOOR = ("by hand, in the model", generator, 2)
TOOL_FLOOR = ("by hand, in the tool", generator, 1)
KINDS = [
    ("wrap_model_call", generator, 2),
    ("wrap_tool_call", generator, 1),
    ("wrap_agent", generator, 1),
    ("wrap_model_attempt", generator, 2),
    ("wrap_tool_attempt", generator, 1),
    ("wrap_model_call", handler, 2),
    ("before_model", node, 2),
    ("before_model", async_node, 2),
    ("after_model", node, 2),
    ("before_agent", node, 1),
    ("after_agent", node, 1),
    ("transform_input", node, 1),
    ("transform_stream", transform, WORDS),
]


async def weather(city: str) -> str:
    return "sunny"


async def reply(request):
    if request.messages[-1].role == "tool":
        return AssistantMessage("word " * WORDS)
    return AssistantMessage("", [ToolCall("1", "weather", {"city": "Oslo"})])


def runner(hook, function, depth):
    middleware = [getattr(enfold, hook)(function) for _ in range(depth)]
    agent = Agent(FunctionModel(reply), tools=[weather], middleware=middleware)

    async def streamed():
        async with agent.stream("Weather?") as events:
            async for _ in events:
                pass

    return streamed if hook == "transform_stream" else lambda: agent.run("Weather?")


# Both floors spell their steps out: a shared coroutine would add its own cost, and so raise them.
def model_floor(depth):
    async def reply_among_generators(request):
        flows = []
        for _ in range(depth):
            flows.append(generator(request))
            await flows[-1].asend(None)
        while flows:
            try:  # noqa: SIM105 - `suppress` would raise the floor
                await flows.pop().asend(request)
            except StopAsyncIteration:
                pass
        return await reply(request)

    agent = Agent(FunctionModel(reply_among_generators), tools=[weather])
    return lambda: agent.run("Weather?")


def tool_floor(depth):
    async def weather(city: str) -> str:
        flows = []
        for _ in range(depth):
            flows.append(generator(city))
            await flows[-1].asend(None)
        while flows:
            try:  # noqa: SIM105 - `suppress` would raise the floor
                await flows.pop().asend(city)
            except StopAsyncIteration:
                pass
        return "sunny"

    agent = Agent(FunctionModel(reply), tools=[weather])
    return lambda: agent.run("Weather?")


async def measure(loop, rounds):
    runs = {MODEL_FLOOR: [model_floor(n) for n in (0, *DEPTHS)]}
    runs |= {TOOL_FLOOR: [tool_floor(n) for n in (0, *DEPTHS)]}
    runs |= {kind: [runner(*kind[:2], n) for n in (0, *DEPTHS)] for kind in KINDS}
    times = {kind: [] for kind in runs}
    for _ in range(rounds):
        for kind, depths in runs.items():
            for run in depths:
                await run()  # warms the caches
            times[kind].append([await cpu_per_call(run, 0.004) * 1e6 for run in depths])
    print(f"\n{loop}\n")
    print("| hook | form | run with none, µs | µs per call with 1 | with 10 | with 100 |")
    print("| --- " * 6 + "|")
    for kind, found in times.items():
        hook, function, calls = kind
        costs = [
            statistics.median(round[place] - round[0] for round in found) / (depth * calls)
            for place, depth in enumerate(DEPTHS, 1)
        ]
        bare = statistics.median(round[0] for round in found)
        cells = " | ".join(f"{cost:.2f}" for cost in costs)
        print(f"| {hook} | {function.__name__.replace('_', ' ')} | {bare:.0f} | {cells} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    rounds = parser.parse_args().rounds
    for loop in ("asyncio", "trio"):
        anyio.run(measure, loop, rounds, backend=loop)
