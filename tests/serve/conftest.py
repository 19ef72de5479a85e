"""Real servers on loopback, each in a thread with its own event loop."""

import asyncio
import logging
import os
import socket
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial

import httpx
import hypercorn.config
import hypercorn.trio
import pytest
import trio
import uvicorn
from fastapi import FastAPI

from enfold import Agent, AssistantMessage, ToolCall, ToolMessage, Usage, tool
from enfold.serve import add_routes
from enfold.testing import FunctionModel
from enfold_middleware import HumanInTheLoop


@contextmanager
def running(app, kind):
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    stop = threading.Event()
    if kind == "uvicorn":
        variant = os.environ.get("ENFOLD_TEST_LOOP")
        loop = "uvloop" if variant == "uvloop" else "asyncio"
        server = uvicorn.Server(
            uvicorn.Config(app, loop=loop, log_config=None, timeout_graceful_shutdown=20)
        )

        async def until_stopped():
            if variant == "eager":
                asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
            await asyncio.to_thread(stop.wait)

        server.main_loop = until_stopped
        work = partial(server.run, [listener])
    else:
        config = hypercorn.config.Config()
        config.bind = [f"fd://{listener.detach()}"]
        config.errorlog = logging.getLogger("hypercorn.error")
        trigger = partial(trio.to_thread.run_sync, stop.wait, abandon_on_cancel=True)
        work = partial(
            trio.run, partial(hypercorn.trio.serve, app, config, shutdown_trigger=trigger)
        )
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        yield url
    finally:
        stop.set()
        thread.join(60)
        listener.close()
        assert not thread.is_alive()


@pytest.fixture
def server_kind():
    return "uvicorn"


@pytest.fixture
def serve(server_kind):
    """`serve(app)` or `serve(agent, **options)` gives a client, whose base is the routes' path."""
    with ExitStack() as stack:

        def start(served, path="/a", **options):
            app = served
            if not isinstance(served, FastAPI):
                add_routes(app := FastAPI(), served, path, **options)
            url = stack.enter_context(running(app, server_kind))
            # hypercorn drops a connection, unannounced, if it has answered before the body came.
            unpooled = httpx.Limits(max_keepalive_connections=0)
            client = httpx.Client(
                base_url=url + path, timeout=60, limits=unpooled, trust_env=False, verify=False
            )
            return stack.enter_context(client)

        yield start


def pytest_generate_tests(metafunc):
    """A test that asks for `both_servers` runs under uvicorn, and under hypercorn on trio."""
    if "both_servers" in metafunc.fixturenames:
        metafunc.parametrize("server_kind", ["uvicorn", "hypercorn"])


@pytest.fixture
def both_servers(server_kind):
    pass


@pytest.fixture
def eventually():
    def wait(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.005)

    return wait


@tool
async def weather(city: str) -> str:
    """Today's weather."""
    return f"Rain in {city}"


@tool
async def pay(amount: int) -> str:
    """Send money."""
    return f"Paid {amount}"


def reply(request):
    last, usage = request.messages[-1], Usage(10, 3)
    if isinstance(last, ToolMessage):
        return AssistantMessage(f"Result: {last.text}", usage=usage)
    if last.text == "fail":
        raise RuntimeError("secret internals")
    if last.text == "weather":
        return AssistantMessage("", [ToolCall("1", "weather", {"city": "Oslo"})], usage)
    if last.text == "pay":
        return AssistantMessage("", [ToolCall("1", "pay", {"amount": 5})], usage)
    return AssistantMessage(f"{len(request.messages)}: {last.text}", usage=usage)


@pytest.fixture
def agent():
    """Counts the messages and repeats the last. "weather" and "pay" call tools; "fail" raises."""
    return Agent(FunctionModel(reply), tools=[weather, pay], middleware=[HumanInTheLoop(["pay"])])
