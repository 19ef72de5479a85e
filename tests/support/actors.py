"""An agent whose turns a test can hold open, and a way to watch a call from outside."""

from collections import defaultdict
from types import SimpleNamespace

import anyio

from enfold import Agent, Reply, TextDelta, Withdrawn
from enfold.testing import FunctionModel


class Desk:
    """Echoes. "hold" waits for `release`, and "fail" raises."""

    def __init__(self, **settings):
        self.agent = Agent(FunctionModel(self.answer), **settings)
        self.served = []
        self._held = defaultdict(anyio.Event)
        self._released = anyio.Event()

    async def answer(self, request):
        text = request.messages[-1].text
        self.served.append((request.run.thread_id, text))
        if text == "hold":
            self._held[request.run.thread_id].set()
            await self._released.wait()
        if text == "fail":
            raise OSError("down")
        return f"re: {text}"

    async def holding(self, thread_id):
        await self._held[thread_id].wait()

    def release(self):
        self._released.set()


async def said(agent, thread_id):
    return [message.text for message in await agent.history(thread_id) if message.role == "user"]


def outcome(group, call):
    box = SimpleNamespace(result=None, error=None, over=False)

    async def watch():
        try:
            box.result = await call
        except Exception as error:
            box.error = error
        box.over = True

    group.start_soon(watch)
    return box


async def until(condition):
    """Wait for something that another replica, or the store's thread, brings about."""
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.005)


def text_of(events):
    """The replies as a reader shows them, who takes back what is withdrawn."""
    replies, partial = [], ""
    for event in events:
        if isinstance(event, TextDelta):
            partial += event.text
        elif isinstance(event, Withdrawn):
            partial = ""
        elif isinstance(event, Reply):
            assert partial == event.message.text
            replies.append(partial)
            partial = ""
    return replies
