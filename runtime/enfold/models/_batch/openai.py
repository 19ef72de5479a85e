"""OpenAI's Batch API: a file of requests goes up, and files of results come back."""

from __future__ import annotations

import os
from collections.abc import Sequence

import anyio.lowlevel
import msgspec

from ...errors import BadRequestError
from .._common.failures import error_from_body
from .._common.remote import RemoteModel
from .._common.wire import Json, encode
from .api import BatchAPI, NotRun, Outcome, RemoteBatch, custom_id

_NAME = "enfold_batch"  # the key in a batch's metadata
_QUEUE_FULL = ("token_limit_exceeded", "request_limit_exceeded")


class _Response(msgspec.Struct):
    status_code: int
    body: msgspec.Raw = msgspec.Raw(b"{}")


class _Result(msgspec.Struct):
    custom_id: str
    response: _Response | None = None
    error: Json | None = None


_decode_result = msgspec.json.Decoder(_Result).decode


class OpenAIBatches(BatchAPI):
    max_requests = 50_000
    max_bytes = 200_000_000
    path = "/batches"
    cursor = "after"

    def __init__(self, model: RemoteModel, endpoint: str) -> None:
        super().__init__(model)
        self._endpoint = endpoint

    async def prepare(self, name: str, bodies: Sequence[bytes]) -> bytes:
        boundary = os.urandom(16).hex()
        head = (
            f'--{boundary}\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
            f'--{boundary}\r\nContent-Disposition: form-data; name="file"; '
            f'filename="enfold-{name}.jsonl"\r\nContent-Type: application/jsonl\r\n\r\n'
        )
        line, url = b'{"custom_id":"%s","method":"POST","url":"%s","body":%s}\n', self._endpoint
        lines = (
            line % (custom_id(name, number).encode(), url.encode(), body)
            for number, body in enumerate(bodies)
        )
        form = b"".join([head.encode(), *lines, f"\r\n--{boundary}--\r\n".encode()])
        body_type = f"multipart/form-data; boundary={boundary}"
        async with self._request("POST", "/files", form, body_type=body_type) as response:
            file = (await self._json(response))["id"]
        options = {"endpoint": url, "completion_window": "24h", "metadata": {_NAME: name}}
        return encode({"input_file_id": file, **options})

    async def is_named(self, batch: RemoteBatch, name: str, size: int) -> bool:
        return (batch.data.get("metadata") or {}).get(_NAME) == name

    async def outcomes(self, batch: RemoteBatch, name: str, size: int) -> dict[str, Outcome]:
        status, ids = batch.data["status"], [custom_id(name, number) for number in range(size)]
        outcomes: dict[str, Outcome] = {}
        if status == "failed":
            outcomes = _refusals(ids, (batch.data.get("errors") or {}).get("data") or [])
        elif status in ("expired", "cancelled"):
            outcomes = dict.fromkeys(ids, NotRun(status))
        for file in filter(None, map(batch.data.get, ("error_file_id", "output_file_id"))):
            async with self._request("GET", f"/files/{file}/content") as response:
                for count, line in enumerate(await self._lines(response)):
                    result = _decode_result(line)
                    outcomes[result.custom_id] = _outcome(result)
                    if count % 1000 == 0:
                        await anyio.lowlevel.checkpoint()
        return outcomes

    def _parse(self, data: Json) -> RemoteBatch:
        status = data["status"]
        return RemoteBatch(
            data["id"],
            float(data["created_at"]),
            has_ended=status in ("completed", "failed", "expired", "cancelled"),
            is_cancelled=status in ("cancelling", "cancelled"),
            data=data,
        )


def _outcome(result: _Result) -> Outcome:
    if result.error or result.response is None:
        code = (result.error or {}).get("code")
        if code in ("batch_expired", "batch_cancelled"):
            return NotRun("expired" if code == "batch_expired" else "cancelled")
        return error_from_body(result.error)
    body, status = bytes(result.response.body), result.response.status_code
    return body if status == 200 else error_from_body(body, status or None)


def _refusals(ids: list[str], errors: list[Json]) -> dict[str, Outcome]:
    """A batch that fails its validation is not run at all, even if a single line is at fault."""
    first = errors[0] if errors else {}
    detail = first.get("message") or "The provider gave no reason."
    if first.get("code") in _QUEUE_FULL:
        return dict.fromkeys(ids, NotRun("queue_full", detail))
    by_line = {error.get("line"): error for error in errors}
    at_fault: dict[str, Outcome] = {
        id: error_from_body(by_line[line], 400) for line, id in enumerate(ids, 1) if line in by_line
    }
    if not at_fault:
        return dict.fromkeys(ids, BadRequestError(f"The batch was refused: {detail}"))
    return dict.fromkeys(ids, NotRun("batch_refused", detail)) | at_fault
