"""Replicas that are killed, each in a fork of one child process. Start it with `child`."""

import itertools
import json
import os
import signal
import sys
import traceback

import anyio

from enfold import Agent, ToolCall, tool
from enfold.actors import Actors
from enfold.stores import _workers, open_store
from enfold.testing import FunctionModel

from .durable import make_agent

MAIL = [("first", "queue"), ("order", "steer"), ("last", "queue")]


def in_fork(function, *arguments, backend):
    """Whether the function got through without its process being killed."""
    __import__(backend)  # once, instead of in each fork
    if not (pid := os.fork()):
        try:
            anyio.run(function, *arguments, backend=backend)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code == 0


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def crash_at_each_commit(location, log, backend):
    """Fork n sends MAIL to the agent and thread named n, and is killed at its step n.

    There is a step before and after each commit and each side effect. Each receipt is written to
    the log. Return the number of forks that were killed before one got through.
    """
    for fatal in range(300):
        if in_fork(_send_until, location, log, fatal, backend=backend):
            return fatal
    raise AssertionError("the mail never ends")


async def _send_until(location, log, fatal):
    steps, commit = itertools.count(), _workers.Workers._commit

    def step():
        if next(steps) == fatal:
            die()

    def stepping(self, db, jobs):
        writes = any(job.kind != "read" for job in jobs)
        for action in step, lambda: commit(self, db, jobs), step:
            if writes or action is not step:
                action()

    store = open_store(location)
    store.lease_ttl = 3600
    async with Actors(make_agent(store, log, step).replace(name=str(fatal))) as actors:
        _workers.Workers._commit = stepping
        for text, on_busy in MAIL:
            receipt = await actors.tell(str(fatal), text, key=text, on_busy=on_busy)
            with open(log, "a") as file:
                file.write(json.dumps([f"receipts {fatal}", text, receipt.id]) + "\n")


def poisoned_agent(location, kills):
    @tool(idempotent=True)
    async def parse():
        await anyio.sleep(0.05)
        return die() if kills else "parsed"

    async def model(request):
        if request.messages[-1].text == "bystander":
            await anyio.sleep(0.3)
        return ToolCall("1", "parse") if request.messages[-1].text == "poison" else "ok"

    return Agent(FunctionModel(model), tools=[parse], store=open_store(location))


def restart_until_well(location, backend):
    """Return how many replicas the poison killed."""
    for deaths in range(20):
        if in_fork(_serve, location, not deaths, backend=backend):
            return deaths
    raise AssertionError("it was never parked")


async def _serve(location, sends):
    async with Actors(
        poisoned_agent(location, kills=True), on_error=lambda failure: None
    ) as actors:
        if sends:
            for thread_id, text in ("u", "bystander"), ("t", "poison"), ("t", "behind"):
                await actors.tell(thread_id, text, key=text, delay=0.3)
            await anyio.sleep(0.3)
        await actors.drain()


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
