"""Agents that act on the words of their input, for batches that span processes.

"fail", "hang", "pid", "crash", "odd", "pause", "send PATH", "slow" and "cut REASON" do as they say.
Any other input is answered in capitals.
"""

import json
import os
import signal
import threading
import time
from pathlib import Path

import anyio

from enfold import Agent, AssistantMessage, AuthError, Middleware, ToolCall, Usage, current_run
from enfold.testing import FunctionModel


class OddError(Exception):
    """Pickles, and then fails to unpickle."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def log(path, text):
    with open(path, "a") as file:
        file.write(f"{text}\n")


async def send(path: str) -> str:
    """A side effect."""
    await anyio.to_thread.run_sync(log, path, "sent")
    return f"crash-once {path}.crashed"


async def ask() -> str:
    """A pause."""
    return current_run().interrupt("Go on?")


async def answer(request):
    text = request.messages[-1].text
    word, _, rest = text.partition(" ")
    if calls := os.environ.get("BATCH_CALLS"):
        log(calls, text)
    match word:
        case "fail" if not os.environ.get("BATCH_MENDED"):
            raise AuthError("wrong key")
        case "odd":
            raise OddError(1, 2)
        case "hang" if not os.environ.get("BATCH_MENDED"):
            await anyio.sleep_forever()
        case "cut" if not os.environ.get("BATCH_MENDED"):
            return AssistantMessage("CU", usage=Usage(6, 1), finish_reason=rest)
        case "caller":
            return request.run.caller
        case "slow":
            await anyio.sleep(0.02)
        case "pid":
            await anyio.sleep(0.05)
            return str(os.getpid())
        case "context":
            return repr(request.run.context)
        case "crash-once" if not Path(rest).exists():
            Path(rest).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        case "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        case "send":
            return ToolCall("1", "send", {"path": rest})
        case "pause":
            return ToolCall("1", "ask")
    return AssistantMessage(text.upper(), usage=Usage(6, 4))


class Quota(Middleware):
    """Answers with its size, which the workers divide."""

    def __init__(self, size):
        self.size = size

    def divided(self, parts):
        return Quota(self.size // parts)

    async def wrap_model_call(self, request):
        yield AssistantMessage(str(self.size))


class Share(Middleware):
    """Tells each run the size of its worker's share."""

    def __init__(self, size):
        self.size = size

    def divided(self, parts):
        return Share(self.size // parts)

    async def before_agent(self, state, run):
        run.locals["share"] = self.size


async def span(request):
    """Where and when the run took place."""
    start = time.monotonic()
    await anyio.sleep(0.05)
    where = {"thread": threading.get_ident(), "share": request.run.locals["share"]}
    return json.dumps({"start": start, "end": time.monotonic(), **where})


class Opened(Middleware):
    def __init__(self, path):
        self.path = path

    async def lifespan(self):
        log(self.path, os.getpid())
        yield


def locked():
    """An agent that cannot be pickled."""
    lock = threading.Lock()
    return Agent(FunctionModel(lambda request: str(lock.locked())))


def broken():
    raise LookupError("no such setting")


plain = Agent(FunctionModel(answer))
agent = plain.replace(tools=[send, ask])
