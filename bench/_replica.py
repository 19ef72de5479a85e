"""One replica in a process of its own, and the handle through which a benchmark drives it.

Commands and replies are lines of JSON. The agent calls one tool, which appends the message to a
file, and then echoes it. The message "hold" waits for ever. Each model call is announced.
"""

import asyncio
import contextlib
import itertools
import json
import logging
import os
import random
import sys
import time
from pathlib import Path

from enfold import Agent, EnfoldError, Run, ToolCall
from enfold.actors import Actors
from enfold.stores import PostgresStore, SQLiteStore
from enfold.testing import FunctionModel

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))  # for its PostgreSQL server


def say(**fields):
    print(json.dumps(fields), flush=True)


def make_agent(location, lease_ttl=20.0, effects=os.devnull, announce=False):
    async def work(text: str, run: Run):
        await asyncio.sleep(random.random() / 50)
        with open(effects, "a") as file:
            file.write(f"{text}\n")
        return "done"

    async def model(request):
        text = next(one.text for one in reversed(request.messages) if one.role == "user")
        if announce:
            say(event=f"began {text}", at=time.time())
        try:
            await asyncio.sleep(3600 if text.startswith("hold") else random.random() / 50)
        except asyncio.CancelledError:
            if announce:
                say(event=f"stopped {text}", at=time.time())
            raise
        is_first = request.messages[-1].role == "user"
        return ToolCall("1", "work", {"text": text}) if is_first else f"re: {text}"

    kind = PostgresStore if location.startswith("postgresql") else SQLiteStore
    store = kind(location, lease_ttl=lease_ttl, timeout=5)
    return Agent(FunctionModel(model), tools=[work], store=store, name="bench")


def plant(fault):
    """Break one of the mechanisms that the soak relies on."""
    from enfold.actors import _claim, _delivery, _sending
    from enfold.actors._errors import cancelled

    async def give_up(self, claim, lead, rows):
        await self._fail(claim, rows, cancelled(self.thread_id, "it was given up"))

    choose = _delivery.choose
    if fault == "keys":
        _sending.keyed_id = lambda row, key: f"k{os.urandom(16).hex()}"
    elif fault == "taking":
        _claim.Claim.take = lambda *arguments: None
    elif fault == "takeover":
        _delivery.Delivery._count_crash = give_up
    elif fault == "order":
        _delivery.choose = lambda replica, rows, saved: choose(replica, rows[::-1], saved)


async def serve(agent_settings, actor_settings, fault):
    logging.disable(logging.WARNING)
    plant(fault)
    commands = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(commands), sys.stdin
    )

    async def obey(number, call, arguments, options):
        began = time.time()
        try:
            if call == "cpu":
                return say(number=number, value=time.process_time(), began=began)
            value = await getattr(actors, call)(*arguments, **options)
            say(number=number, value=getattr(value, "id", value), began=began)
        except EnfoldError as error:
            say(number=number, error=f"{type(error).__name__}: {error}")

    actors = Actors(make_agent(**agent_settings), on_error=lambda failure: None, **actor_settings)
    async with actors, asyncio.TaskGroup() as tasks:
        say(event="open", at=time.time())
        async for line in commands:
            tasks.create_task(obey(*json.loads(line)))


class Replica:
    """Use it with `async with`. `call` raises ConnectionError if the call fails in any way."""

    def __init__(self, agent_settings, actor_settings=None, fault=None):
        self._settings = json.dumps([agent_settings, actor_settings or {}, fault])
        self._numbers, self._replies = itertools.count(), {}

    async def __aenter__(self):
        pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
        command = sys.executable, __file__, self._settings
        self.process = await asyncio.create_subprocess_exec(*command, **pipes)
        self._reader = asyncio.create_task(self._read())
        try:
            await self.time_of("open")
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info):
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()
        await self._reader

    async def _read(self):
        async for line in self.process.stdout:
            reply = json.loads(line)
            future = self._future(reply.get("number", reply.get("event")))
            if not future.done():
                future.set_result(reply)
        for future in self._replies.values():
            if not future.done():
                future.set_result({"error": "the process has ended"})

    def _future(self, key):
        return self._replies.setdefault(key, asyncio.get_running_loop().create_future())

    async def _reply(self, key):
        if self._reader.done():
            raise ConnectionError("the process has ended")
        reply = await self._future(key)
        del self._replies[key]
        if "error" in reply:
            raise ConnectionError(reply["error"])
        return reply

    async def call(self, name, *arguments, **options):
        """The value that the method of `Actors` returned, and the time when the call began."""
        number = next(self._numbers)
        if not self._reader.done():
            self.process.stdin.write(
                json.dumps([number, name, arguments, options]).encode() + b"\n"
            )
        reply = await self._reply(number)
        return reply["value"], reply["began"]

    async def time_of(self, event):
        return (await self._reply(event))["at"]


if __name__ == "__main__":
    asyncio.run(serve(*json.loads(sys.argv[1])))
