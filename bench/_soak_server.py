"""The soak's server: `python _soak_server.py LOOP PROVIDER_URL FOLDER`. It also audits itself."""

import asyncio
import gc
import json
import logging
import random
import socket
import sys
import threading
import time
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import anyio
import psutil

import enfold
import enfold_middleware as built_in
from enfold import Agent, Run
from enfold.models import OpenAIChat
from enfold.stores import SQLiteStore

EMAIL = "ada@example.com"


def is_valid(history):
    """`history` has, for each message, the ids that it calls and the id that it answers."""
    due = []
    for calls, answers in history:
        if answers != (due.pop(0) if due else None):
            return False
        due += calls
    return not due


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
        expected = enfold.ModelError | built_in.RunTimeoutError
        if record.name == "enfold.actors":  # it logs a refusal whose client has left
            expected |= enfold.ThreadPausedError | enfold.ResumeError
        if loud and not isinstance(error, expected):
            print(text, file=sys.stderr)
            self.found[f"{record.name} logged {type(error).__name__}"] += 1


class Payments:
    def __init__(self):
        self.begun, self.ended = Counter(), 0

    def take(self):
        """The counts since the last call."""
        begun, ended = self.begun, self.ended
        self.begun, self.ended = Counter(), 0
        twice = sum(times > 1 for times in begun.values())
        return twice, {"payments": ended, "payments cut short": begun.total() - ended}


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

    async def pay(what: str) -> str:
        payments.begun[what] += 1  # a message asks for one at most
        await anyio.sleep(random.uniform(0, 0.15))
        payments.ended += 1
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
    """Send `text`, or with none approve and resume. Stop that run in the manner `how`."""
    if text:
        run, stream = (partial(one, text, thread_id=thread) for one in (agent.run, agent.stream))
    else:
        answers = approvals(await agent.threads.get(thread))
        run, stream = (partial(one, thread, answers) for one in (agent.resume, agent.stream_resume))

    async def streamed():
        async with stream() as events:
            async for _ in events:
                if how == "break" and random.random() < 0.1:
                    return "stopped"
        return "ended"

    async def whole():
        await run()
        return "ended"

    native = how == "native" and anyio.get_cancelled_exc_class() is asyncio.CancelledError
    work = streamed if how == "break" or random.random() < 0.5 else whole
    try:
        if native:
            async with asyncio.timeout(after):
                return await work()
        with anyio.fail_after(after):
            return await work()
    except (enfold.ModelError, enfold.ThreadError):
        return "failed"
    except TimeoutError:
        return "stopped"


def approvals(thread):
    return (thread and {one.id: built_in.Approve() for one in thread.interrupts}) or None


async def finish(agent, thread_id):
    """Take the thread to the end of its turn, so that it is read as stored, with no repair."""
    for _ in range(20):
        thread = await agent.threads.get(thread_id)
        if thread is None or thread.status == "done":
            return thread
        try:
            await agent.resume(thread_id, approvals(thread))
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
    }
    for problem in filter(checks.get, checks):
        print(problem, thread, acknowledged, file=sys.stderr)
        problems[problem] += 1
    await agent.threads.delete(thread_id)


async def drop_cancelled_timers():
    """Each holds on to the run that set it, until asyncio has over 100 and most are cancelled."""
    for _ in range(1000):
        asyncio.get_running_loop().call_later(60, int).cancel()
    await asyncio.sleep(0)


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

    log, payments, stop = Problems(), Payments(), anyio.Event()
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
        twice, counts = payments.take()
        log.found["a payment ran twice"] += twice
        log.found["a thread outlived its deletion"] += len(await agent.threads.list())
        await anyio.sleep(0.6)  # a request that the cache shares may outlast its run
        if loop == "asyncio":
            await drop_cancelled_timers()
        return {"counts": counts, "holdings": holdings()}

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


if __name__ == "__main__":
    loop, url, folder = sys.argv[1:]
    anyio.run(serve, loop, url, Path(folder), backend=loop)
