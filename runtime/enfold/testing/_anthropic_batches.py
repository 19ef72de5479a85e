"""The simulated provider's copy of Anthropic's Message Batches API."""

from __future__ import annotations

from collections import Counter
from datetime import UTC, datetime
from functools import partial
from typing import Annotated

import msgspec
from aiohttp import web

from ._batches import Batch, Batches, json_lines, lose_answer, page
from ._completions import Json
from ._other_apis import MESSAGES

MAX_REQUESTS = 100_000
MAX_BYTES = 256_000_000
_PATH = "/v1/messages/batches"
_ERRORS = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class _Request(msgspec.Struct, forbid_unknown_fields=True):
    custom_id: Annotated[str, msgspec.Meta(pattern=r"^[a-zA-Z0-9_-]{1,64}$")]
    params: Json


class _Create(msgspec.Struct, forbid_unknown_fields=True):
    requests: list[_Request]


class AnthropicRoutes:
    def __init__(self, batches: Batches) -> None:
        self._engine = batches
        self._batches: dict[str, Batch] = {}
        self.table = [
            web.post(_PATH, self.create),
            web.get(_PATH, self.list_all),
            web.get(_PATH + "/{id}", self.retrieve),
            web.get(_PATH + "/{id}/results", self.results),
            web.post(_PATH + "/{id}/cancel", self.cancel),
        ]

    async def create(self, request: web.Request) -> web.Response:
        if len(data := await request.read()) > MAX_BYTES:
            return _error(413, "The request is too large.")
        if "anthropic-version" not in request.headers:
            return _error(400, "anthropic-version: header is required")
        try:
            asked = msgspec.json.decode(data, type=_Create).requests
        except ValueError as error:
            return _error(400, str(error))
        requests = {one.custom_id: one.params for one in asked}
        if not 0 < len(requests) == len(asked) <= MAX_REQUESTS:
            return _error(400, f"Send 1 to {MAX_REQUESTS} requests, each with its own custom_id.")
        if isinstance(fault := self._engine.next_fault(), int):
            return _error(fault, "An injected fault.")
        if not self._engine.has_room(len(requests)):
            return _error(429, "This batch would exceed the limit on queued requests.")
        batch = Batch(self._engine.new_id("msgbatch_"), MESSAGES, [*requests.items()], {})
        self._batches[batch.id] = batch
        self._engine.start(batch)
        await lose_answer(request, fault)
        return web.json_response(self._show(request, batch))

    async def list_all(self, request: web.Request) -> web.Response:
        self._engine.advance()
        show = partial(self._show, request)
        return web.json_response(page([*self._batches.values()], request.query, "after_id", show))

    async def retrieve(self, request: web.Request) -> web.Response:
        if (batch := self._find(request)) is None:
            return _error(404, "No such batch.")
        return web.json_response(self._show(request, batch))

    async def results(self, request: web.Request) -> web.Response:
        if (batch := self._find(request)) is None or not batch.ending:
            return _error(404, "No such results.")
        lines = [{"custom_id": id, "result": _result(batch, id)} for id, _ in batch.requests]
        return web.Response(body=json_lines(lines), content_type="application/x-jsonl")

    async def cancel(self, request: web.Request) -> web.Response:
        if (batch := self._find(request)) is None:
            return _error(404, "No such batch.")
        if batch.ending:
            return _error(400, "Cannot cancel a batch that has ended.")
        self._engine.cancel(batch)
        return web.json_response(self._show(request, batch))

    def _find(self, request: web.Request) -> Batch | None:
        self._engine.advance()
        return self._batches.get(request.match_info["id"])

    def _show(self, request: web.Request, batch: Batch) -> Json:
        counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
        if batch.ending:
            status, url = "ended", f"{request.url.origin()}{_PATH}/{batch.id}/results"
            counts |= Counter(_result(batch, id)["type"] for id, _ in batch.requests)
        else:
            status, url = "canceling" if batch.cancelled else "in_progress", None
            counts["processing"] = len(batch.requests)
        return {
            "id": batch.id,
            "type": "message_batch",
            "processing_status": status,
            "request_counts": counts,
            "created_at": _date(batch.created),
            "expires_at": _date(batch.created + self._engine.expiry),
            "ended_at": _date(batch.ended),
            "cancel_initiated_at": _date(batch.cancelled),
            "archived_at": None,
            "results_url": url,
        }


def _result(batch: Batch, id: str) -> Json:
    if id not in batch.results:
        return {"type": "canceled" if batch.cancelled else "expired"}
    status, reply = batch.results[id]
    if status == 200:
        return {"type": "succeeded", "message": reply}
    return {"type": "errored", "error": _error_body(status, reply)}


def _date(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def _error_body(status: int, message: str) -> Json:
    kind = _ERRORS.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}, "request_id": None}


def _error(status: int, message: str) -> web.Response:
    return web.json_response(_error_body(status, message), status=status)
