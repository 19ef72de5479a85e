"""The HTTP servers of `enfold serve`: uvicorn on asyncio, and Hypercorn on trio."""

from __future__ import annotations

import logging
import math
import os
import signal
import socket
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

import anyio

from enfold import needs_extra

from ._errors import CommandError

if TYPE_CHECKING:
    from fastapi import FastAPI

BACKLOG = 2048
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise CommandError(
            f"Cannot listen on {host}:{port}: {reason}. Try another --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


async def serve(
    app: FastAPI,
    agent: AbstractAsyncContextManager[object],
    listener: socket.socket,
    loop: str,
    drain: int,
    announce: Callable[[], None],
) -> None:
    # The lifespan begins here, not in the server, so that an agent that cannot open fails with
    # its own error. The agent is held open, so that it closes in peace after the deadline.
    async with agent:
        with anyio.CancelScope() as lifespan:
            async with app.router.lifespan_context(app):
                server = _hypercorn if loop == "trio" else _uvicorn
                # The turns that have no request get what the requests have left of the drain.
                lifespan.deadline = await server(app, listener, drain, announce) + drain


async def _uvicorn(
    app: FastAPI, listener: socket.socket, drain: int, announce: Callable[[], None]
) -> float:
    """Like `_hypercorn`, it returns the time at which it was told to stop."""
    with needs_extra("serve"):
        import uvicorn

    config = uvicorn.Config(
        app, lifespan="off", log_config=None, backlog=BACKLOG, timeout_graceful_shutdown=drain
    )
    stopped_at = -math.inf

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            nonlocal stopped_at
            stopped_at = anyio.current_time()
            await super().shutdown(sockets)

    server = Server(config)
    # It says how many requests outlasted the drain, and would add a traceback for each.
    cancelled = anyio.get_cancelled_exc_class()
    logging.getLogger("uvicorn.error").addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], cancelled))
    )
    # uvicorn raises the signal again when it has drained, which would end the process before
    # the agent has closed.
    before = {number: signal.signal(number, server.handle_exit) for number in STOP_SIGNALS}
    try:
        announce()
        await server.serve([listener])
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if server.force_exit:  # a second Ctrl+C
            for task in server.server_state.tasks:
                task.cancel()
    return -math.inf if server.force_exit else stopped_at


async def _hypercorn(
    app: Any, listener: socket.socket, drain: int, announce: Callable[[], None]
) -> float:
    with needs_extra("serve"):
        from hypercorn.config import Config
        from hypercorn.trio import serve as run_hypercorn

    stopped_at = -math.inf

    async def until_signal() -> None:
        nonlocal stopped_at
        with anyio.open_signal_receiver(*STOP_SIGNALS) as signals:
            announce()
            await anext(signals)
        stopped_at = anyio.current_time()

    config = Config()
    config.bind, config.backlog = [f"fd://{listener.detach()}"], BACKLOG
    config.graceful_timeout, config.errorlog = drain, logging.getLogger("hypercorn.error")
    await run_hypercorn(app, config, shutdown_trigger=until_signal)
    return stopped_at
