"""The simulated provider's copy of OpenAI's Batch API, and of as much of Files as that needs."""

from __future__ import annotations

import time
from typing import Any, Literal

import msgspec
from aiohttp import web

from ._batches import Batch, Batches, json_lines, lose_answer, page
from ._completions import Json
from ._other_apis import CHAT, RESPONSES

MAX_REQUESTS = 50_000
MAX_BYTES = 200_000_000
_FORMATS = {"/v1/chat/completions": CHAT, "/v1/responses": RESPONSES}


class _Create(msgspec.Struct, forbid_unknown_fields=True):
    input_file_id: str
    endpoint: Literal["/v1/chat/completions", "/v1/responses"]
    completion_window: Literal["24h"]
    metadata: dict[str, str] | None = None
    output_expires_after: Json | None = None


class _Line(msgspec.Struct, forbid_unknown_fields=True):
    custom_id: str
    method: Literal["POST"]
    url: str
    body: Json


class OpenAIRoutes:
    def __init__(self, batches: Batches) -> None:
        self._engine = batches
        self._batches: dict[str, Batch] = {}
        self._files: dict[str, bytes] = {}
        self.table = [
            web.post("/v1/files", self.upload),
            web.get("/v1/files/{id}/content", self.download),
            web.post("/v1/batches", self.create),
            web.get("/v1/batches", self.list_all),
            web.get("/v1/batches/{id}", self.retrieve),
            web.post("/v1/batches/{id}/cancel", self.cancel),
        ]

    async def upload(self, request: web.Request) -> web.Response:
        form: Json = {}
        filename = ""
        async for part in await request.multipart():
            field: Any = part
            form[field.name], filename = bytes(await field.read()), field.filename or filename
        if form.get("purpose") != b"batch" or not filename.endswith(".jsonl"):
            return _error(400, 'Upload a .jsonl file with the purpose "batch".')
        if len(data := form["file"]) > MAX_BYTES:
            return _error(413, "The file is too large.")
        about = {"filename": filename, "bytes": len(data), "created_at": int(time.time())}
        fixed = {"object": "file", "purpose": "batch", "status": "processed"}
        return web.json_response({"id": self._keep(data), **about, **fixed})

    async def download(self, request: web.Request) -> web.Response:
        data = self._files.get(request.match_info["id"])
        return _error(404, "No such file.") if data is None else web.Response(body=data)

    async def create(self, request: web.Request) -> web.Response:
        try:
            asked = msgspec.json.decode(await request.read(), type=_Create)
        except ValueError as error:
            return _error(400, str(error))
        if asked.input_file_id not in self._files:
            return _error(400, "No such file.")
        if isinstance(fault := self._engine.next_fault(), int):
            return _error(fault, "An injected fault.")
        requests, errors = _read(self._files[asked.input_file_id], asked.endpoint)
        if not errors and not self._engine.has_room(len(requests)):
            errors = [{"code": "token_limit_exceeded", "message": "Enqueued token limit reached."}]
        fields = msgspec.structs.asdict(asked)
        del fields["output_expires_after"]
        batch = Batch(self._engine.new_id("batch_"), _FORMATS[asked.endpoint], requests, fields)
        self._batches[batch.id] = batch
        # The file is checked after the answer, so a bad one shows only in the batch's status.
        answer = self._show(batch) | {"status": "validating"}
        if errors:
            batch.requests, batch.ending, batch.ended = [], "failed", time.time()
            fields["errors"] = {"object": "list", "data": errors[:100]}
        else:
            self._engine.start(batch)
        await lose_answer(request, fault)
        return web.json_response(answer)

    async def list_all(self, request: web.Request) -> web.Response:
        self._engine.advance()
        found = page([*self._batches.values()], request.query, "after", self._show)
        return web.json_response({"object": "list", **found})

    async def retrieve(self, request: web.Request) -> web.Response:
        self._engine.advance()
        batch = self._batches.get(request.match_info["id"])
        return web.json_response(self._show(batch)) if batch else _error(404, "No such batch.")

    async def cancel(self, request: web.Request) -> web.Response:
        self._engine.advance()
        if (batch := self._batches.get(request.match_info["id"])) is None:
            return _error(404, "No such batch.")
        if batch.ending:
            return _error(409, f"Cannot cancel a batch that is {batch.ending}.")
        self._engine.cancel(batch)
        return web.json_response(self._show(batch))

    def _keep(self, data: bytes) -> str:
        self._files[id := self._engine.new_id("file-")] = data
        return id

    def _show(self, batch: Batch) -> Json:
        if batch.ended and f"{batch.ending}_at" not in batch.fields:
            batch.fields[f"{batch.ending}_at"] = int(batch.ended)
            self._write_results(batch)
        good = sum(status == 200 for status, _ in batch.results.values())
        total = len(batch.requests)
        failed = (total if batch.ending else len(batch.results)) - good
        return {
            "id": batch.id,
            "object": "batch",
            "status": batch.ending or ("cancelling" if batch.cancelled else "in_progress"),
            "created_at": int(batch.created),
            "expires_at": int(batch.created + self._engine.expiry),
            "request_counts": {"total": total, "completed": good, "failed": failed},
            "output_file_id": None,
            "error_file_id": None,
            **batch.fields,
        }

    def _write_results(self, batch: Batch) -> None:
        files: dict[str, list[Json]] = {"output_file_id": [], "error_file_id": []}
        for id, _ in batch.requests:
            line: Json = {"id": self._engine.new_id("batch_req_"), "custom_id": id}
            status, reply = batch.results.get(id, (None, ""))
            if status is None:
                error = {"code": f"batch_{batch.ending}", "message": "The request did not run."}
                line |= {"response": None, "error": error}
            else:
                body = reply if status == 200 else _error_body(status, reply)
                response = {"status_code": status, "request_id": line["id"], "body": body}
                line |= {"response": response, "error": None}
            files["output_file_id" if status == 200 else "error_file_id"].append(line)
        batch.fields |= {key: self._keep(json_lines(rows)) for key, rows in files.items() if rows}


def _read(data: bytes, endpoint: str) -> tuple[list[tuple[str, Json]], list[Json]]:
    """The requests in a file, and what is wrong with it."""
    requests: dict[str, Json] = {}
    errors: list[Json] = []
    model = None
    for number, text in enumerate(data.splitlines(), 1):
        try:
            line = msgspec.json.decode(text, type=_Line)
        except ValueError as error:
            errors.append({"code": "invalid_json_line", "message": str(error), "line": number})
            continue
        model = model or line.body.get("model")
        faults = {
            "duplicate_custom_id": line.custom_id in requests,
            "mismatched_url": line.url != endpoint,
            "mismatched_model": not model or line.body.get("model") != model,
        }
        for code in filter(faults.get, faults):
            errors.append({"code": code, "message": code.replace("_", " "), "line": number})
        requests[line.custom_id] = line.body
    if not errors and not 0 < len(requests) <= MAX_REQUESTS:
        errors.append({"code": "invalid_request", "message": f"Send 1 to {MAX_REQUESTS} requests."})
    return [*requests.items()], errors


def _error_body(status: int, message: str) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def _error(status: int, message: str) -> web.Response:
    return web.json_response(_error_body(status, message), status=status)
