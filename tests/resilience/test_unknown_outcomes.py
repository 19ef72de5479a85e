"""A call that may have had its effect is not repeated, and an error's text stays private."""

import errno
import socket
import ssl
import subprocess
import urllib.request
from contextlib import asynccontextmanager, suppress
from functools import partial

import aiohttp
import anyio
import httpx
import httpx2
import psycopg
import pytest
import requests
import trio
from anyio.abc import SocketAttribute
from anyio.to_thread import run_sync

from enfold import tool
from enfold_middleware import ToolError, ToolRetry, ToolTimeoutError
from support.agents import call, results, scripted

pytestmark = pytest.mark.anyio

SECRET = "key=planted"


async def outcome(work, *middleware, idempotent=False):
    """How often the tool ran, and what the model was told."""
    calls = []

    @tool(idempotent=idempotent)
    async def charge() -> str:
        calls.append(1)
        if isinstance(work, Exception):
            raise work
        await work()
        return "charged"

    middleware = middleware or [ToolRetry(initial_delay=0)]
    agent = scripted(call("charge"), "done", tools=[charge], middleware=middleware)
    (result,) = results((await agent.run("Pay")).messages)
    assert result.is_error
    return len(calls), result.text


def chained(error, **links):
    for name, inner in links.items():
        setattr(error, f"__{name}__", inner)
    return error


@pytest.mark.parametrize(
    "error",
    [
        TimeoutError(SECRET),
        ConnectionError(SECRET),
        BrokenPipeError(SECRET),
        OSError(errno.ENETRESET, SECRET),
        ssl.SSLEOFError(SECRET),
        subprocess.TimeoutExpired(SECRET, 1),
        anyio.BrokenResourceError(SECRET),
        anyio.EndOfStream(SECRET),
        trio.TooSlowError(SECRET),
        psycopg.OperationalError(SECRET),
        psycopg.errors.AdminShutdown(SECRET),
        ToolTimeoutError(SECRET),
        chained(RuntimeError(SECRET), cause=httpx.ReadTimeout(SECRET)),
        chained(RuntimeError(SECRET), context=ConnectionResetError()),
        chained(TimeoutError(SECRET), context=ConnectionRefusedError()),
        ExceptionGroup(SECRET, [ConnectionRefusedError(), ExceptionGroup("", [ConnectionError()])]),
    ],
    ids=lambda error: type(error).__name__,
)
async def test_only_an_idempotent_tool_is_repeated_when_the_outcome_is_unknown(error):
    for middleware in ToolRetry(initial_delay=0), ToolError(type(error)):
        calls, told = await outcome(error, middleware)
        assert (calls, "outcome is unknown" in told, SECRET in told) == (1, True, False)
    assert (await outcome(error, idempotent=True))[0] == 3


@pytest.mark.parametrize("error", [ValueError(SECRET), psycopg.errors.DeadlockDetected(SECRET)])
async def test_a_plain_failure_is_repeated_and_told_by_its_type(error):
    told = f"charge failed after 3 attempt(s). {type(error).__name__}"
    assert await outcome(error) == (3, told)


async def test_tool_error_quotes_only_a_class_that_it_was_given():
    error = FileNotFoundError(SECRET)
    assert await outcome(error, ToolError(OSError)) == (1, "FileNotFoundError")
    assert await outcome(error, ToolError(type(error))) == (1, f"FileNotFoundError: {SECRET}")


async def with_httpx(library, url):
    async with library.AsyncClient(trust_env=False, verify=False) as client:
        (await client.get(url)).raise_for_status()


async def with_aiohttp(url):
    async with aiohttp.ClientSession(raise_for_status=True) as client, client.get(url) as response:
        await response.read()


def with_requests(url):
    with requests.Session() as client:
        client.trust_env = False
        client.get(url, timeout=10).raise_for_status()


def with_urllib(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
            response.read()
    except urllib.error.HTTPError as error:
        error.close()
        raise


CLIENTS = {
    "httpx": partial(with_httpx, httpx),
    "httpx2": partial(with_httpx, httpx2),
    "aiohttp": with_aiohttp,
    "requests": partial(run_sync, with_requests),
    "urllib": partial(run_sync, with_urllib),
}


@asynccontextmanager
async def server(reply):
    """It reads a request, sends `reply` and hangs up. With None, its port refuses connections."""

    async def answer(stream):
        async with stream:
            with suppress(anyio.EndOfStream, anyio.BrokenResourceError):
                await stream.receive()
                await stream.send(reply)

    if reply is None:
        with socket.socket() as unheard:
            unheard.bind(("127.0.0.1", 0))
            yield unheard.getsockname()[1]
        return
    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    async with listener, anyio.create_task_group() as group:
        group.start_soon(listener.serve, answer)
        yield listener.extra(SocketAttribute.local_port)
        group.cancel_scope.cancel()


@pytest.mark.parametrize(
    ("reply", "attempts"),
    [
        (b"", 1),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf", 1),
        (b"HTTP/1.1 504 Gateway Timeout\r\nContent-Length: 0\r\n\r\n", 1),
        (b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n", 3),
        (None, 3),
    ],
    ids=["hang-up", "half", "504", "503", "refused"],
)
@pytest.mark.parametrize(
    ("anyio_backend", "client"),
    [("asyncio", name) for name in CLIENTS] + [("trio", "httpx"), ("trio", "httpx2")],
    indirect=["anyio_backend"],
)
async def test_real_clients(client, reply, attempts):
    async with server(reply) as port:
        calls, told = await outcome(partial(CLIENTS[client], f"http://127.0.0.1:{port}/?{SECRET}"))
    assert (calls, "unknown" in told, SECRET in told) == (attempts, attempts == 1, False)
