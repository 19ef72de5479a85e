"""Rate limits, retries and cancellation, against a simulated provider in another process."""

import argparse
import asyncio
import gc
import random
import sys
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import anyio
import psutil

from _common import report
from enfold import Agent, EnfoldError, tool
from enfold.testing import FunctionModel, SimulatedProvider
from enfold_middleware import Cache, Hedge, ModelRetry, RateLimit, RedisBackend, Timeout

LONGEST = 120  # seconds for any one case
LATENCY = 0.05, 0.15


@tool
async def echo(text: str) -> str:
    """Say it back."""
    return text


async def drive(agent, prompts, workers=1000):
    """Run every prompt, and count the outcomes."""
    outcomes, left = Counter(), iter(prompts)

    async def work():
        for prompt in left:
            try:
                outcomes["right" if (await agent.run(prompt)).output == prompt else "wrong"] += 1
            except Exception as error:
                outcomes[type(error).__name__ if isinstance(error, EnfoldError) else "untyped"] += 1

    with anyio.fail_after(LONGEST):
        async with agent, anyio.create_task_group() as group:
            for _ in range(workers):
                group.start_soon(work)
    return outcomes


async def warm_up():
    """Import the HTTP client, which happens on first use."""
    async with SimulatedProvider(process=True) as provider:
        await provider.model().ask("Hi")


async def saturate(runs, provider, *middleware, words=1):
    async with provider:
        prompts = [f"{n:04} " * words for n in range(runs)]
        start = time.monotonic()
        outcomes = await drive(Agent(provider.model(), middleware=middleware), prompts)
        return provider.stats(), time.monotonic() - start, outcomes["right"] == runs


def known_verdict(what, use, stats, all_right):
    claim = f"{what}: {use:.1%} used (target 95%), {stats.throttled} 429s (target 0)"
    return report(claim, use >= 0.95 and not stats.throttled and all_right)


async def known(args, backend=None):
    """The share of the steady rate. The client's opening burst earns it no credit."""
    rpm = args.rate * 60
    provider = SimulatedProvider(latency=LATENCY, requests_per_minute=rpm, process=True)
    limit = RateLimit(requests_per_minute=rpm, backend=backend)
    stats, seconds, all_right = await saturate(args.runs, provider, limit)
    use = (stats.answered - args.rate / 4) / (args.rate * seconds)
    where = " through Redis" if backend else ""
    return known_verdict(f"known limit of {rpm} requests/min{where}", use, stats, all_right)


async def redis(args):
    with redis_url() as url:
        return await known(args, RedisBackend(url, name="bench", on_outage="error"))


@contextmanager
def redis_url():
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.redis import running_redis

    with running_redis() as server:
        yield server.url


async def tokens(args):
    """Calls of about 500 tokens, which add up to the opening minute's worth and 15 s more."""
    tpm = args.runs * 500 * 60 // 75
    provider = SimulatedProvider(latency=LATENCY, tokens_per_minute=tpm, process=True)
    limit = RateLimit(tokens_per_minute=tpm)
    stats, seconds, all_right = await saturate(args.runs, provider, limit, words=200)
    use = stats.tokens / (tpm + tpm / 60 * seconds)
    return known_verdict(f"known limit of {tpm} tokens/min", use, stats, all_right)


async def unknown(args):
    """The share of all that the provider would have accepted, its opening burst included."""
    cap = round(args.rate * sum(LATENCY) / 2)
    cases = {
        "request rate": {"requests_per_minute": args.rate * 60},
        "request rate, no advised delay": {
            "requests_per_minute": args.rate * 60,
            "retry_after": False,
        },
        "concurrency": {"max_concurrent": cap},
    }
    verdicts = []
    for name, limits in cases.items():
        provider = SimulatedProvider(latency=LATENCY, process=True, **limits)
        stack = ModelRetry(8, initial_delay=0.1), RateLimit(adaptive=True)
        stats, seconds, all_right = await saturate(args.runs, provider, *stack)
        burst = limits.get("max_concurrent", args.rate)
        use = stats.answered / (burst + args.rate * seconds)
        refused = stats.throttled / stats.requests
        claim = f"unknown {name}: {use:.1%} used (target 80%), {refused:.1%} 429s (target under 5%)"
        verdicts.append(report(claim, use >= 0.8 and refused < 0.05 and all_right))
    return all(verdicts)


async def faults(args):
    shares = {429: 0.06, 500: 0.06, 503: 0.06, "stall": 0.06, "cut": 0.06}
    async with SimulatedProvider(latency=LATENCY, faults=shares, process=True) as provider:
        stack = [ModelRetry(initial_delay=0.05), Timeout(model=2)]
        agent = Agent(provider.model(), tools=[echo], middleware=stack)
        outcomes = await drive(agent, map(str, range(args.runs)), workers=300)
        stats = provider.stats()
    failed = sum(stats.faults.values()) / stats.requests
    return report(
        f"{failed:.0%} of requests failing: {dict(outcomes)} (target: none wrong or untyped)",
        outcomes["right"] > 0 and not outcomes["wrong"] and not outcomes["untyped"],
    )


async def free_slots(limit, most):
    """How many calls the limit lets in at once."""
    inside = []

    async def stay(request):
        inside.append(request)
        await anyio.sleep_forever()

    async with Agent(FunctionModel(stay), middleware=[limit]) as agent:
        with anyio.move_on_after(1.5):
            async with anyio.create_task_group() as group:
                for _ in range(most + 5):
                    group.start_soon(agent.run, "Hi")
    return len(inside)


async def cancel(args, backend=None):
    """Runs are started until so many have been cancelled; on asyncio, half of them natively."""
    chance, outcomes, slots, target = random.Random(1), Counter(), 40, args.runs // 2

    async def one(prompt):
        if chance.random() < 0.5:
            return await agent.run(prompt)
        async with agent.stream(prompt) as events:
            async for _ in events:
                pass
        return events.result

    async def work():
        while outcomes["cancelled"] < target:
            prompt, seconds = str(chance.randrange(target)), chance.uniform(0, 0.6)
            try:
                if args.loop == "asyncio" and chance.random() < 0.5:
                    result = await asyncio.wait_for(one(prompt), seconds)
                else:
                    with anyio.fail_after(seconds):
                        result = await one(prompt)
                outcomes["right" if result.output == prompt else "wrong"] += 1
            except EnfoldError:
                outcomes["failed"] += 1
            except TimeoutError:
                outcomes["cancelled"] += 1

    def census():
        return len(anyio.get_running_tasks()), psutil.Process().num_fds()

    shares = {429: 0.01, 500: 0.15, "stall": 0.07, "cut": 0.07}
    limit = RateLimit(
        requests_per_minute=30_000, tokens_per_minute=1e7, max_concurrent=slots, backend=backend
    )
    async with SimulatedProvider(latency=LATENCY, faults=shares, process=True) as provider:
        hedge = Hedge(0.1, model=provider.model("other"))  # the same one would share the flight
        stack = [ModelRetry(initial_delay=0.05), hedge, Cache(), limit, Timeout(model=0.5)]
        agent = Agent(provider.model(), tools=[echo], middleware=stack)
        before = census()
        gc.disable()  # or the collector might tidy away what leaked
        with anyio.fail_after(LONGEST):
            async with agent:
                async with anyio.create_task_group() as group:
                    for _ in range(50):
                        group.start_soon(work)
                permits = slots - await free_slots(limit, slots)
                open_requests = provider.stats().in_flight
        await anyio.sleep(0.1)
        tasks, sockets = (now - then for now, then in zip(census(), before, strict=True))
        gc.enable()
        requests = provider.stats().requests
    return report(
        f"{dict(outcomes)} with {requests} requests{' through Redis' if backend else ''}; leaked: "
        f"{permits} permits, {open_requests} requests, {sockets} sockets, {tasks} tasks (target 0)",
        not (permits or open_requests or sockets > 0 or tasks or outcomes["wrong"]),
    )


async def cancel_redis(args):
    with redis_url() as url:
        return await cancel(args, RedisBackend(url, name="bench", on_outage="error"))


async def provider(args):
    """The simulated provider must not be what the other benchmarks measure."""
    async with SimulatedProvider(latency=2, process=True) as provider:
        (child,) = psutil.Process().children()
        before, start = sum(child.cpu_times()[:2]), time.process_time()
        outcomes = await drive(Agent(provider.model()), map(str, range(args.runs)))
        cost = (sum(child.cpu_times()[:2]) - before) / args.runs
        own, peak = (time.process_time() - start) / args.runs, provider.stats().peak_in_flight
    return report(
        f"the provider held {peak} requests at once (target {min(1000, args.runs)}), at "
        f"{cost * 1000:.2f} ms of CPU each; the client took {own * 1000:.2f} ms",
        peak >= min(1000, args.runs) and outcomes["right"] == args.runs,
    )


CASES = {
    case.__name__: case
    for case in (known, tokens, redis, unknown, faults, cancel, cancel_redis, provider)
}


async def main(args):
    await warm_up()
    return all([await CASES[name](args) for name in args.cases or CASES])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--runs", type=int, default=2000, help="half as many are cancelled")
    parser.add_argument("--rate", type=int, default=200, help="the limit, in requests a second")
    parser.add_argument("--loop", choices=["asyncio", "trio"], default="asyncio")
    args = parser.parse_args()
    if strangers := set(args.cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(strangers)}")
    sys.exit(not anyio.run(main, args, backend=args.loop))
