"""The HTTP servers of `enfold serve`: uvicorn on asyncio, and Hypercorn on trio."""

from __future__ import annotations

import logging
import os
import signal
import socket
from collections.abc import Callable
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
    app: FastAPI, listener: socket.socket, loop: str, drain: int, announce: Callable[[], None]
) -> None:
    # The lifespan begins here, not in the server, so that an agent that cannot open fails with
    # its own error.
    async with app.router.lifespan_context(app):
        await (_hypercorn if loop == "trio" else _uvicorn)(app, listener, drain, announce)


async def _uvicorn(
    app: FastAPI, listener: socket.socket, drain: int, announce: Callable[[], None]
) -> None:
    with needs_extra("serve"):
        import uvicorn

    config = uvicorn.Config(
        app, lifespan="off", log_config=None, backlog=BACKLOG, timeout_graceful_shutdown=drain
    )
    server = uvicorn.Server(config)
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


async def _hypercorn(
    app: Any, listener: socket.socket, drain: int, announce: Callable[[], None]
) -> None:
    with needs_extra("serve"):
        from hypercorn.config import Config
        from hypercorn.trio import serve as run_hypercorn

    async def until_signal() -> None:
        with anyio.open_signal_receiver(*STOP_SIGNALS) as signals:
            announce()
            await anext(signals)

    config = Config()
    config.bind, config.backlog = [f"fd://{listener.detach()}"], BACKLOG
    config.graceful_timeout, config.errorlog = drain, logging.getLogger("hypercorn.error")
    await run_hypercorn(app, config, shutdown_trigger=until_signal)
