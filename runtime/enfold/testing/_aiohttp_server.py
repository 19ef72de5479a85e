"""The simulated provider's HTTP side. It runs on an asyncio loop of its own."""

from __future__ import annotations

import math
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
import msgspec
from aiohttp import web

from ._anthropic_batches import AnthropicRoutes
from ._batches import Batches
from ._behaviour import Behaviour, Fault, Meter
from ._completions import Completion
from ._openai_batches import OpenAIRoutes

_MAX_REQUEST_BYTES = 300 * 2**20  # This is above the largest batch, so that the APIs can refuse it.
_BACKLOG = 4096


@asynccontextmanager
async def serving(behaviour: Behaviour, port: int = 0) -> AsyncIterator[int]:
    """Listen on loopback, and give the port."""
    routes = _Routes(behaviour)
    app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
    app.router.add_post("/v1/chat/completions", routes.complete)
    app.router.add_get("/stats", routes.stats)
    app.add_routes([*OpenAIRoutes(routes.batches).table, *AnthropicRoutes(routes.batches).table])
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
    with socket.create_server(("127.0.0.1", port), backlog=_BACKLOG) as listener:
        await runner.setup()
        assert runner.server is not None
        routes.server = runner.server
        try:
            await web.SockSite(runner, listener, backlog=_BACKLOG).start()
            yield listener.getsockname()[1]
        finally:
            await runner.cleanup()


class _Routes:
    server: web.Server

    def __init__(self, behaviour: Behaviour) -> None:
        self._behaviour = behaviour
        self._meter = Meter(behaviour)
        self.batches = Batches(behaviour, self._meter)

    async def stats(self, request: web.Request) -> web.Response:
        self.batches.advance()
        others = [one for one in self.server.connections if one is not request.protocol]
        self._meter.stats.connections = sum(one.transport is not None for one in others)
        return _json(self._meter.stats)

    async def complete(self, request: web.Request) -> web.StreamResponse:
        meter, stats = self._meter, self._meter.stats
        data = await request.read()
        stats.requests += 1
        try:
            body = msgspec.json.decode(data, type=dict[str, Any])
            completion = Completion(body, self._behaviour)
        except Exception as error:  # the request is malformed, or the `reply` function failed
            return _error(400, f"Cannot answer this request: {error!r}", "invalid_request_error")
        tokens = completion.usage.total_tokens
        if meter.never_fits(tokens):
            return _error(413, f"{tokens} tokens are over the limit.", "request_too_large")
        if over := meter.admit(tokens):
            return self._throttle(*over)
        fault = meter.next_fault()
        if fault == 429:
            return self._throttle("requests", 0.05)
        if isinstance(fault, int):
            return _error(fault, "An injected fault.", "injected_fault")
        if fault == "refusal":
            completion.refuse()
        stats.in_flight += 1
        stats.peak_in_flight = max(stats.peak_in_flight, stats.in_flight)
        response = web.StreamResponse()
        try:
            if latency := meter.next_latency():
                await anyio.sleep(latency)
            if not body.get("stream") and fault in (None, "refusal"):
                stats.answered += fault is None
                return web.Response(body=completion.whole(), content_type="application/json")
            with suppress(ConnectionError):  # the client has left
                await self._in_pieces(request, response, body, completion, fault)
            return response
        finally:
            stats.in_flight -= 1

    async def _in_pieces(
        self,
        request: web.Request,
        response: web.StreamResponse,
        body: dict[str, Any],
        completion: Completion,
        fault: Fault | None,
    ) -> None:
        if body.get("stream"):
            response.content_type, pieces = "text/event-stream", [*completion.pieces()]
        else:
            response.content_type, pieces = "application/json", [completion.whole()[:20]]
        if fault in ("stall", "cut"):
            del pieces[(len(pieces) + 1) // 2 :]
        await response.prepare(request)
        for number, piece in enumerate(pieces):
            if number and self._behaviour.chunk_delay:
                await anyio.sleep(self._behaviour.chunk_delay)
            await response.write(piece)
        if fault == "stall":
            await anyio.sleep_forever()  # cancelled when the client leaves
        elif fault == "cut":
            if request.transport is not None:
                request.transport.close()
        else:
            with_usage = bool((body.get("stream_options") or {}).get("include_usage"))
            self._meter.stats.answered += fault is None
            await response.write_eof(completion.ending(with_usage=with_usage))

    def _throttle(self, limit: str, seconds: float) -> web.Response:
        response = _error(429, f"Rate limit reached for {limit}.", "rate_limit_exceeded")
        if (advice := self._behaviour.retry_after) is not False:
            seconds = seconds if advice is True else advice
            response.headers["retry-after"] = str(math.ceil(seconds))
            response.headers["retry-after-ms"] = str(math.ceil(seconds * 1000))
        return response


def _error(status: int, message: str, code: str) -> web.Response:
    return _json({"error": {"message": message, "type": code, "code": code}}, status)


def _json(value: Any, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json")
