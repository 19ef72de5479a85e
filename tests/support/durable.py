"""An agent whose tools leave a record in a file, and the child processes that run it.

Start one with `child(role, *arguments)`.
"""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import anyio

from enfold import Agent, AssistantMessage, Run, ToolCall, tool
from enfold.errors import StoreError
from enfold.stores import open_store
from enfold.testing import FunctionModel

ROUNDS = {"order": [["charge", "email", "look_up"], ["charge"]], "refund": [["refund"]]}
ROUNDS["pay"] = [["charge"], ["email"]]


async def model(request):
    """Make the calls that ROUNDS has for the last prompt, then echo it."""
    last = max(n for n, message in enumerate(request.messages) if message.role == "user")
    prompt = request.messages[last].text
    done = sum(message.role == "assistant" for message in request.messages[last:])
    if names := next(iter(ROUNDS.get(prompt, [])[done:]), None):
        # The ids repeat from round to round, as some providers' do.
        calls = [ToolCall(f"c{n}", name, {"step": done}) for n, name in enumerate(names)]
        return AssistantMessage(tool_calls=calls)
    return f"re: {prompt}"


def make_agent(store, log=os.devnull, step=lambda: None):
    """`step` is called just before and just after each side effect."""

    def effect(run, number):
        label = f"{run.tool_call.name} {number}"
        step()
        with open(log, "a") as file:
            file.write(json.dumps([run.thread_id, label, run.idempotency_key]) + "\n")
        step()
        run.update({label: "done"})
        return f"did {label}"

    async def charge(step: int, run: Run):
        """Take money."""
        return effect(run, step)

    def email(step: int, run: Run):
        """Send mail, from a thread."""
        return effect(run, step)

    @tool(idempotent=True)
    async def look_up(step: int, run: Run):
        """Read something."""
        await anyio.lowlevel.checkpoint()
        return effect(run, step)

    async def refund(step: int, run: Run):
        """Give money back, if a person agrees."""
        return effect(run, step) if run.interrupt("Refund?") else "declined"

    return Agent(FunctionModel(model), tools=[charge, email, look_up, refund], store=store)


def effects(log, thread_id):
    """The (label, idempotency key) of each side effect on a thread."""
    rows = map(json.loads, log.read_text().splitlines() if log.exists() else [])
    return [(label, key) for thread, label, key in rows if thread == thread_id]


@contextlib.contextmanager
def child(role, *arguments):
    command = [sys.executable, "-m", role.__module__, role.__name__, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def report(process):
    """What a child's role returned."""
    output = process.stdout.read()
    assert process.wait() == 0
    return json.loads(output)


def crash_everywhere(location, log, backend, story="order"):
    """Play a story in one fork after another. Fork n, on thread "n", is killed at its step n.

    There is a step before and after each write to the store and each side effect. Return the
    number of forks that were killed before one got through.
    """
    __import__(backend)  # once, instead of in each fork
    store = open_store(location)
    for fatal in range(200):
        if not (pid := os.fork()):
            try:
                anyio.run(_run_until, store, log, fatal, STORIES[story], backend=backend)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if code == 0:
            return fatal
        assert code == -signal.SIGKILL
    raise AssertionError("the run never ends")


async def _run_until(store, log, fatal, story):
    steps = itertools.count()

    def step():
        if next(steps) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    def with_steps(write):
        async def stepping(*args, **options):
            step()
            result = await write(*args, **options)
            step()
            return result

        return stepping

    store.lease_ttl = 3600
    store.acquire, store.append = with_steps(store.acquire), with_steps(store.append)
    await story(store, log, step, str(fatal))


async def _order(store, log, step, thread_id):
    await make_agent(store, log, step).run("order", thread_id=thread_id)


def make_family(store, log, step=lambda: None, *, deep):
    """A child that takes a payment. If `deep`, a grandchild beside it waits to give a refund."""

    def above(name, tasks, **settings):
        def reply(request):
            if len(request.messages) > 1:
                return "+".join(message.text for message in request.messages[2:])
            calls = [ToolCall(task, to.name, {"task": task}) for task, to in tasks.items()]
            return AssistantMessage(tool_calls=calls)

        tools = [agent.as_tool() for agent in tasks.values()]
        return Agent(FunctionModel(reply), tools=tools, name=name, **settings)

    clerk = make_agent(None, log, step)
    tasks = {"pay": clerk} | ({"help": above("middle", {"refund": clerk})} if deep else {})
    return above("top", tasks, store=store)


async def to_the_end(agent, thread_id):
    """Start or resume the thread, and agree to all that is asked."""
    is_new = await agent.threads.get(thread_id) is None
    result = await (agent.run("go", thread_id=thread_id) if is_new else agent.resume(thread_id))
    while result.interrupts:
        result = await agent.resume(thread_id, {one.id: True for one in result.interrupts})
    return result


def _family(deep):
    return lambda store, log, step, id: to_the_end(make_family(store, log, step, deep=deep), id)


STORIES = {"order": _order, "child": _family(False), "family": _family(True)}


async def _together(agent, calls):
    """Make the calls at once, when the parent says so."""
    async with agent:
        input("ready\n")
        async with anyio.create_task_group() as group:
            for call in calls:
                group.start_soon(call)


def talk(location, name, turns, backend):
    """Send concurrent messages to thread "t", and return the replies."""
    agent, replies, numbers = make_agent(open_store(location)), [], itertools.count()

    async def send():
        replies.append((await agent.run(f"{name} {next(numbers)}", thread_id="t")).output)

    anyio.run(_together, agent, [send] * int(turns), backend=backend)
    return replies


def approve(location, log, interrupt_id, backend):
    agent, outcomes = make_agent(open_store(location), log), []

    async def answer():
        outcomes.append((await agent.resume("t", {interrupt_id: True})).status)

    anyio.run(_together, agent, [answer], backend=backend)
    return outcomes[0]


def fill_the_disk(location, backend):
    """Talk until the files may grow no more, then make room and talk again."""
    import resource

    agent, acknowledged = make_agent(open_store(location)), []
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    async def main():
        async with agent:
            resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, before[1]))
            try:
                for number in range(500):
                    await agent.run(f"{number} {'x' * 2000}", thread_id="t")
                    acknowledged.append(number)
            except StoreError as error:
                resource.setrlimit(resource.RLIMIT_FSIZE, before)
                await agent.run("with room again", thread_id="t")
                return acknowledged, str(error)

    return anyio.run(main, backend=backend)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
