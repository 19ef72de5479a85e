"""A soak: a production stack on SQLite behind the HTTP routes, with everything going wrong.

The provider throttles, fails, stalls and cuts its streams. Clients leave midway, cancel each
other's runs and race for the same threads. Runs inside the server are cancelled at random moments.
The load comes in waves. After each, every thread is finished, checked and deleted, and the server
counts what it still holds. The first third of the waves is warm-up, for pools and caches to fill.
"""

import argparse
import asyncio
import gc
import json
import logging
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

import aiohttp
import anyio
import psutil

import enfold
import enfold_middleware as built_in
from _common import report
from enfold import Agent, Run, ToolCall
from enfold.models import OpenAIChat
from enfold.stores import SQLiteStore
from enfold.testing import SimulatedProvider

EMAIL = "ada@example.com"
FAULTS = {429: 0.01, 500: 0.04, 503: 0.04, 400: 0.01, "cut": 0.05, "stall": 0.02, "refusal": 0.01}
PLANS = ("", "look", "look,look,crunch", "pay", "look,pay", "flaky,hang", "crunch")
# What a client may be told here: done, no such thread, thread busy or paused, provider failed.
STATUSES = {200, 404, 409, 422, 429, 502, 503, 504}


def is_valid(history):
    """`history` has, for each message, the ids that it calls and the id that it answers."""
    due = []
    for calls, answers in history:
        if answers != (due.pop(0) if due else None):
            return False
        due += calls
    return not due


# The server, in a process of its own


class Problems(logging.Handler):
    """Keeps what was logged with a traceback, or by an event loop."""

    def __init__(self):
        super().__init__()
        self.found = Counter()

    def emit(self, record):
        text = self.format(record)
        if EMAIL in text:
            self.found[f"an address in the log of {record.name}"] += 1
        error = record.exc_info and record.exc_info[1]
        loud = error or record.name in ("asyncio", "py.warnings")
        if loud and not isinstance(error, enfold.ModelError | built_in.RunTimeoutError):
            print(text, file=sys.stderr)
            self.found[f"{record.name} logged {type(error).__name__}"] += 1


def build_agent(url, folder, payments):
    async def look(what: str) -> str:
        await anyio.sleep(random.uniform(0, 0.02))
        return f"{what}: write to {EMAIL}"

    def crunch(what: str) -> str:
        time.sleep(random.uniform(0, 0.02))
        return "crunched"

    async def flaky(what: str) -> str:
        if random.random() < 0.5:
            raise ConnectionError("The line is down.")
        return "got through"

    async def hang(what: str) -> str:
        await anyio.sleep(random.choice([0, 60]))
        return "woke"

    async def pay(what: str, run: Run) -> str:
        payments[run.idempotency_key] += 1
        await anyio.sleep(random.uniform(0, 0.03))
        return "paid"

    stack = [
        built_in.Logging(),
        built_in.PII("email", apply_to_output=True, apply_to_tool_results=True),
        built_in.ModelCallLimit(run_limit=12),
        built_in.ToolCallLimit(run_limit=6),
        built_in.ToolError(lambda error, request: "It failed."),
        built_in.ToolRetry(tools=["flaky"], initial_delay=0.01),
        built_in.ModelRetry(initial_delay=0.01),
        built_in.Hedge(0.06),
        built_in.HumanInTheLoop({"pay": True}),
        built_in.Cache(folder / "cache.db", max_entries=50, tools=["look"]),
        built_in.Timeout(model=0.5, idle=0.3, tool={"hang": 0.1}, run=5),
        built_in.RateLimit(requests_per_minute=30_000, tokens_per_minute=1e8, max_concurrent=24),
    ]
    model = OpenAIChat("simulated", base_url=url, api_key="key")
    tools, store = [look, crunch, flaky, hang, pay], SQLiteStore(folder / "threads.db")
    return Agent(model, tools=tools, middleware=stack, store=store)


async def run_and_cancel(agent, thread, text, how, after):
    """Whether the run got to its end before it was stopped in the manner `how`."""

    async def streamed():
        async with agent.stream(text, thread_id=thread) as events:
            async for _ in events:
                if how == "break" and random.random() < 0.1:
                    return False
        return True

    native = how == "native" and anyio.get_cancelled_exc_class() is asyncio.CancelledError
    with suppress(TimeoutError, enfold.ModelError, enfold.ThreadError):
        work = streamed if how == "break" or random.random() < 0.5 else None
        work = work or partial(agent.run, text, thread_id=thread)
        if native:
            async with asyncio.timeout(after):
                return bool(await work())
        with anyio.fail_after(after):
            return bool(await work())
    return False


async def finish(agent, thread_id):
    """Take the thread to the end of its turn, so that it is read as stored, with no repair."""
    for _ in range(20):
        thread = await agent.threads.get(thread_id)
        if thread is None or thread.status == "done":
            return thread
        answers = {one.id: built_in.Approve() for one in thread.interrupts}
        try:
            await agent.resume(thread_id, answers or None)
        except (enfold.ModelError, enfold.ResumeError, built_in.RunTimeoutError):
            await anyio.sleep(0.05)
    return thread


async def audit(agent, thread_id, acknowledged, problems):
    thread = await finish(agent, thread_id)
    messages = thread.messages if thread else []
    history = [
        ([call.id for call in getattr(one, "tool_calls", ())], getattr(one, "tool_call_id", None))
        for one in messages
    ]
    said = Counter(one.text.split()[0] for one in messages if one.role == "user")
    checks = {
        "a thread cannot be finished": thread is not None and thread.status != "done",
        "a stored history is invalid": not is_valid(history),
        "an acknowledged message is lost": any(not said[mark] for mark in acknowledged),
        "a message is stored twice": any(times > 1 for times in said.values()),
        "an address is in the store": EMAIL in repr(await agent.threads.originals(thread_id)),
    }
    for problem in filter(checks.get, checks):
        print(problem, thread, acknowledged, file=sys.stderr)
        problems[problem] += 1
    await agent.threads.delete(thread_id)


def holdings():
    gc.collect()
    process = psutil.Process()
    return {
        "blocks": sys.getallocatedblocks(),
        "resident MB": round(process.memory_info().rss / 1e6, 1),
        "runs": sum(type(one) is Run for one in gc.get_objects()),
        "tasks": len(anyio.get_running_tasks()),
        "descriptors": process.num_fds(),
        "threads": threading.active_count(),
    }


async def serve(loop, url, folder):
    from enfold.serve import create_app

    log, payments, stop = Problems(), Counter(), anyio.Event()
    logging.basicConfig(level=logging.INFO, handlers=[log])
    logging.captureWarnings(True)
    warnings.simplefilter("always", ResourceWarning)
    agent = build_agent(url, folder, payments)
    app = create_app(agent, playground=False)

    @app.post("/soak/run")
    async def run(options: dict):
        return await run_and_cancel(agent, **options)

    @app.post("/soak/audit")
    async def audit_all(acknowledged: dict):
        async with enfold.task_group() as group:
            for thread_id, marks in acknowledged.items():
                group.start_soon(audit, agent, thread_id, marks, log.found)
        log.found["a payment ran twice"] += sum(times > 1 for times in payments.values())
        log.found["a thread outlived its deletion"] += len(await agent.threads.list())
        paid = len(payments)
        payments.clear()
        await anyio.sleep(0.6)  # a request that the cache shares may outlast its run
        return {"paid": paid, "holdings": holdings()}

    @app.post("/soak/stop")
    async def stop_serving():
        stop.set()

    before = holdings()
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(listener.getsockname()[1], flush=True)
    await (on_hypercorn if loop == "trio" else on_uvicorn)(app, listener, stop)
    print(json.dumps({"before": before, "after": holdings(), "problems": +log.found}))


async def on_uvicorn(app, listener, stop):
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))
    async with anyio.create_task_group() as group:
        group.start_soon(server.serve, [listener])
        await stop.wait()
        server.should_exit = True


async def on_hypercorn(app, listener, stop):
    import hypercorn.trio

    config = hypercorn.Config()
    config.bind, config.errorlog = [f"fd://{listener.detach()}"], logging.getLogger("hypercorn")
    await hypercorn.trio.serve(app, config, shutdown_trigger=stop.wait)


# The provider and the clients


def reply(problems, ids, body):
    """A prompt's second word lists the tools to call."""
    messages = body["messages"]
    history = [
        ([call["id"] for call in one.get("tool_calls") or ()], one.get("tool_call_id"))
        for one in messages
    ]
    problems["the provider got an invalid history"] += not is_valid(history)
    problems["the provider got an address"] += EMAIL in json.dumps(messages)
    mark, plan, *_ = f"{messages[-1]['content']} . .".split(" ")
    if messages[-1]["role"] == "user" and plan:
        return [ToolCall(f"c{next(ids)}", name, {"what": mark}) for name in plan.split(",")]
    return f"All is done, and {EMAIL} will hear of it before the day is out."


class Clients:
    def __init__(self, session, seed, problems):
        self.session, self.random, self.problems = session, random.Random(seed), problems
        self.marks, self.counts = count(), Counter()

    async def call(self, path, body=None, *, method="POST", patience=None):
        """The body of a 200, or else None. After `patience` seconds the client hangs up."""
        try:
            async with (
                asyncio.timeout(patience or 60),
                self.session.request(method, path, json=body) as response,
            ):
                text = await response.text()
        except TimeoutError:
            self.counts["dropped"] += 1
            self.problems["a request hung"] += patience is None
            return None
        self.counts[response.status] += 1
        self.problems[f"status {response.status}"] += response.status not in STATUSES
        self.problems["a client got an address"] += EMAIL in text
        return text if response.status == 200 else None

    async def act(self, threads):
        pick, chance = self.random.choice, self.random.random
        thread, mark, stream = pick([*threads]), f"m{next(self.marks)}", chance() < 0.5
        text = f"{mark} {pick(PLANS)} for {EMAIL}"
        common = f"m{self.random.randrange(40)} {pick(PLANS[:3])} please"  # these meet in the cache
        moment = 0.001 + self.random.expovariate(1 / 0.08)
        call = partial(self.call, patience=moment if chance() < 0.3 else None)
        match pick(["message"] * 4 + ["inside"] * 3 + ["resume"] * 3 + ["cancel", "plain", "chat"]):
            case "message":
                answer = await call(
                    f"/threads/{thread}/messages", {"input": text, "stream": stream}
                )
                if answer and (not stream or "event: end" in answer):
                    threads[thread].append(mark)
            case "inside":
                how = pick(["scope", "native", "break"])
                options = {"thread": thread, "text": text, "how": how, "after": moment}
                if await self.call("/soak/run", options) == "true":
                    threads[thread].append(mark)
                else:
                    self.counts["stopped inside"] += 1
            case "resume":
                if view := await self.call(f"/threads/{thread}", method="GET"):
                    decision = {"type": pick(["approve", "approve", "reject"])}
                    answers = {one["id"]: decision for one in json.loads(view)["interrupts"]}
                    await call(f"/threads/{thread}/resume", {"answers": answers, "stream": stream})
            case "cancel":
                self.counts["cancelled"] += "true" in (
                    await call(f"/threads/{thread}/cancel") or ""
                )
            case "plain":
                await call(pick(["/invoke", "/stream"]), {"input": common})
            case "chat":
                messages = [{"role": "user", "content": common}]
                body = {"model": "agent", "messages": messages, "stream": stream}
                await call("/v1/chat/completions", body)


async def load(port, args, problems):
    samples = []
    connector = aiohttp.TCPConnector(
        force_close=True
    )  # so that none is open when the server counts
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector) as session:
        clients = Clients(session, args.seed, problems)

        async def client(threads):
            for _ in range(args.actions):
                await clients.act(threads)

        for wave in range(args.waves):
            start = time.monotonic()
            threads = {f"w{wave}-{n}": [] for n in range(args.clients * 2)}
            await asyncio.gather(*(client(threads) for _ in range(args.clients)))
            async with session.post("/soak/audit", json=threads, raise_for_status=True) as response:
                found = await response.json()
            samples.append(found["holdings"])
            clients.counts.update(
                threads=len(threads),
                acknowledged=sum(map(len, threads.values())),
                payments=found["paid"],
            )
            held = "  ".join(f"{name} {value}" for name, value in samples[-1].items())
            print(f"wave {wave + 1:3}  {time.monotonic() - start:4.1f} s  {held}", flush=True)
        await clients.call("/soak/stop")
    return samples, clients.counts


def soak(loop, args):
    print(f"\n{loop}\n", flush=True)
    problems = Counter()
    provider = SimulatedProvider(
        partial(reply, problems, count()),
        latency=(0.0, 0.07),
        chunk_delay=0.002,
        retry_after=0.05,
        faults=FAULTS,
        seed=args.seed,
    )
    with provider, tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--serve", loop, provider.url, folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
            try:
                work = load(int(server.stdout.readline()), args, problems)
                samples, counts = asyncio.run(asyncio.wait_for(work, args.limit))
                last = json.loads(server.communicate(timeout=60)[0])
            finally:
                with suppress(subprocess.TimeoutExpired):
                    server.wait(5)  # if it is dying, let it say why
                server.kill()
        stats = provider.stats()
    print(f"clients: {dict(counts)}\nprovider: {stats.requests} requests, faults {stats.faults}")
    problems.update(last["problems"])
    return judge(loop, args, samples, last, +problems)


def judge(loop, args, samples, last, problems):
    third = len(samples) // 3
    middle, late = samples[-2 * third : -third], samples[-third:]
    actions = third * args.clients * args.actions
    # Idle connections and cancelled timers come and go, each holding on to the run that made it.
    # So the lows count, with some slack. Beyond that, one block for each action is a leak.
    allowed = {"blocks": 4000 + actions, "resident MB": 5, "runs": args.clients, "tasks": 0}
    allowed |= {"descriptors": 8, "threads": 4}
    verdicts = [report(f"{loop}: problems: {dict(problems) or 'none'}", not problems)]
    for name, most in allowed.items():
        was, now = (min(one[name] for one in part) for part in (middle, late))
        claim = f"{loop}: {name} {was:g} -> {now:g} over {actions} actions; at most {most} more"
        verdicts.append(report(claim, now - was <= most))
    for name in ("tasks", "descriptors"):
        was, now = last["before"][name], last["after"][name]
        verdicts.append(report(f"{loop}: {name} {was} before serving, {now} after", now <= was))
    return all(verdicts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loop", choices=["asyncio", "trio"], help="default: both")
    parser.add_argument("--waves", type=int, default=12)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--actions", type=int, default=15, help="of each client in each wave")
    parser.add_argument("--limit", type=float, default=300, help="seconds, for each loop")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        loop, url, folder = args.serve
        sys.exit(anyio.run(serve, loop, url, Path(folder), backend=loop))
    if args.waves < 3:
        parser.error("--waves starts at 3.")
    met = [soak(loop, args) for loop in ([args.loop] if args.loop else ["asyncio", "trio"])]
    sys.exit(not all(met))
