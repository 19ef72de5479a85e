"""What a run costs as it is deployed: on a thread, under the built-ins, and delta by delta.

All that one table compares takes turns in short slices, so a slow minute slows each side alike.
Times are CPU time. A figure is the median over the rounds, and so is a ratio.
"""

import argparse
import asyncio
import gc
import logging
import statistics
import subprocess
import sys
import time
from contextlib import AsyncExitStack
from functools import partial
from itertools import count

import enfold_middleware as built_in
from _common import HERE, cpu_per_call, print_table, provider, report
from enfold import Agent, AssistantMessage, TextDelta, ToolCall, Usage
from enfold.models import OpenAIChat
from enfold.testing import FunctionModel
from peers.work import ANSWER, EMAIL, GAP, PROMPT, Work, paced_prompt, prose

MODEL = "openai:gpt-4o-mini"
STREAMS, DELTAS = 50, 50
NO_ADDRESS = "What is the weather in Oslo? Write to me about it."
BUILT_INS = {
    "Logging": built_in.Logging,
    "PII": partial(built_in.PII, "email", apply_to_output=True, apply_to_tool_results=True),
    "ModelCallLimit": partial(built_in.ModelCallLimit, run_limit=10),
    "ToolCallLimit": partial(built_in.ToolCallLimit, run_limit=10),
    "ModelRetry": built_in.ModelRetry,
    "ToolRetry": built_in.ToolRetry,
    "Timeout": partial(built_in.Timeout, model=60, tool=30),
    "RateLimit": partial(built_in.RateLimit, requests_per_minute=1e9, tokens_per_minute=1e12),
}


class Listed(FunctionModel):
    provider = "openai"  # so that the price list knows it


async def reference(stack, middleware=(), *, on_thread=False, prompt=NO_ADDRESS):
    """The reference run, checked once. On a thread, each run starts a new one."""
    work, usage, threads = Work(), Usage(50, 10), count()

    async def reply(request):
        messages = request.messages
        calls = await work.think(messages[0].content, messages[-1].role == "tool")
        calls = [ToolCall(id, name, {**args}) for id, name, args in calls]
        return AssistantMessage("" if calls else ANSWER, calls, usage=usage)

    model = Listed(reply, name=MODEL.partition(":")[2])
    agent = Agent(model, tools=[work.weather], middleware=middleware)
    await stack.enter_async_context(agent)

    async def run():
        return (await agent.run(prompt, thread_id=str(next(threads)) if on_thread else None)).output

    assert (await run(), work.model_calls, work.tool_calls) == (ANSWER, 2, 1)
    assert not EMAIL.search(work.prompt_seen), "the address was not redacted"
    return run


async def deployed_run(stack):
    middleware = [make() for make in BUILT_INS.values()]
    return await reference(stack, middleware, on_thread=True, prompt=PROMPT)


async def take_turns(timers, rounds):
    """For each name, what `await timer()` gave in each round after a first to warm up."""
    gc.collect()
    gc.freeze()  # No side pays for walking what another has imported.
    samples = {name: [] for name in timers}
    for _ in range(rounds + 1):
        for name, timer in timers.items():
            samples[name].append(await timer())
    return {name: values[1:] for name, values in samples.items()}


def timed(runs, options):
    return {name: partial(cpu_per_call, run, options.seconds) for name, run in runs.items()}


def ratio(samples, name, base):
    return statistics.median(a / b for a, b in zip(samples[name], samples[base], strict=True))


def show(samples, unit, *bases):
    lines = [
        [name, f"{statistics.median(values) * 1e6:,.0f}"]
        + [f"{ratio(samples, name, base):.2f}" for base in bases]
        for name, values in samples.items()
    ]
    print_table(["", f"µs {unit}", *(f"against {base}" for base in bases)], *lines)


def at_most(most, claim, figure):
    return report(f"{claim}: {figure:.3f}; target {most}", figure <= most)


async def runs(stack, options):
    from peers.on_agent_framework import build

    work = Work()
    peer = await stack.enter_async_context(build(work))
    work.check(await peer())
    bare, thread, whole = "the bare run", "on a thread in memory", "the deployed run"
    rival = "agent-framework's bare run"
    each = {f"with `{name}`": await reference(stack, [make()]) for name, make in BUILT_INS.items()}
    compared = {
        bare: await reference(stack),
        thread: await reference(stack, on_thread=True),
        **each,
        whole: await deployed_run(stack),
        rival: peer,
    }
    samples = await take_turns(timed(compared, options), options.rounds)
    show(samples, "a run", bare, rival)
    added, dearest = max((ratio(samples, name, bare) - 1, name) for name in each)
    return [
        at_most(0.6, f"{whole}, of {rival}", ratio(samples, whole, rival)),
        at_most(2.2, f"{thread}, in bare runs", ratio(samples, thread, bare)),
        at_most(1, f"added {dearest}, the dearest, in bare runs", added),
    ]


async def budget(stack, options):
    given, listed = "`prices=`", "the price list"
    prices = {MODEL: {"input": 0.15, "output": 0.6}}
    compared = {
        given: await reference(stack, [built_in.Budget(cost=1, prices=prices)]),
        listed: await reference(stack, [built_in.Budget(cost=1)]),
    }
    samples = await take_turns(timed(compared, options), options.rounds)
    show(samples, "a run with `Budget(cost=)`", given)
    return [at_most(1.1, f"{listed}, of {given}", ratio(samples, listed, given))]


async def deltas(stack, options):
    url = f"http://127.0.0.1:{stack.enter_context(provider())}/paced"

    async def stream(agent, place):
        await asyncio.sleep(GAP * place / STREAMS)
        async with agent.stream(paced_prompt("prose", DELTAS)) as events:
            pieces = [event.text async for event in events if type(event) is TextDelta]
        assert "".join(pieces) == prose(DELTAS)

    async def per_delta(agent):
        start = time.process_time()
        await asyncio.gather(*(stream(agent, place) for place in range(STREAMS)))
        return (time.process_time() - start) / (STREAMS * DELTAS)

    plain, guarded = "no guard", "three `PII` guards"
    timers = {}
    for name, kinds in (plain, ()), (guarded, ("email", "credit_card", "ip")):
        guards = [built_in.PII(kind, apply_to_output=True) for kind in kinds]
        agent = Agent(OpenAIChat("model", base_url=url, api_key="key"), middleware=guards)
        timers[name] = partial(per_delta, await stack.enter_async_context(agent))
    samples = await take_turns(timers, min(options.rounds, 7))
    show(samples, "a lone delta", plain)
    return [at_most(1.25, f"a lone delta under {guarded}", ratio(samples, guarded, plain))]


async def vercel(stack, options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    node = stack.enter_context(subprocess.Popen(["node", HERE / "peers/vercel/run.js"], **pipes))
    if not (version := node.stdout.readline().strip()):
        sys.exit("This row needs Node.js 22 or later, and `npm install` in bench/peers/vercel.")

    async def on_node():
        print(options.seconds, file=node.stdin, flush=True)
        return float(node.stdout.readline())

    bare, rival = "the bare run", f"the Vercel AI SDK on Node {version}"
    timers = timed({bare: await reference(stack)}, options) | {rival: on_node}
    samples = await take_turns(timers, options.rounds)
    show(samples, "a run", rival)
    return [at_most(0.25, f"{bare}, of {rival}", ratio(samples, bare, rival))]


ROWS = {row.__name__: row for row in (runs, budget, deltas, vercel)}


def make_log_records():
    """Records are made and handed to a handler, which neither formats nor writes them."""
    logger = logging.getLogger("enfold")
    logger.handlers, logger.propagate = [logging.NullHandler()], False
    logger.setLevel(logging.INFO)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=[*ROWS])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=0.1, help="of CPU in each slice")
    options, met = parser.parse_args(), []
    make_log_records()
    for row in options.rows:
        async with AsyncExitStack() as stack:
            met += await ROWS[row](stack, options)
        print()
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
