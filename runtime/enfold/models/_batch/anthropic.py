"""Anthropic's Message Batches API: the requests go up in one body."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime

import anyio.lowlevel
import msgspec

from ...errors import ModelError
from .._common.failures import error_from_body
from .._common.wire import Json
from .api import BatchAPI, NotRun, Outcome, RemoteBatch, custom_id


class _Result(msgspec.Struct):
    type: str
    message: msgspec.Raw = msgspec.Raw(b"{}")
    error: Json | None = None


class _Line(msgspec.Struct):
    custom_id: str
    result: _Result


_decode_line = msgspec.json.Decoder(_Line).decode


class AnthropicBatches(BatchAPI):
    max_requests = 100_000
    max_bytes = 256_000_000
    path = "/v1/messages/batches"
    cursor = "after_id"

    async def prepare(self, name: str, bodies: Sequence[bytes]) -> bytes:
        requests = (
            b'{"custom_id":"%s","params":%s}' % (custom_id(name, number).encode(), body)
            for number, body in enumerate(bodies)
        )
        return b'{"requests":[%s]}' % b",".join(requests)

    async def is_named(self, batch: RemoteBatch, name: str, size: int) -> bool | None:
        """A batch has no label here. Only its results, once it has ended, show whose it is."""
        if sum((batch.data.get("request_counts") or {}).values()) != size:
            return False
        if not batch.has_ended:
            return None
        try:
            return custom_id(name, 0) in await self.outcomes(batch, name, size)
        except ModelError as error:
            if error.status == 404:  # It has been deleted, or is too old to have results.
                return False
            raise

    async def outcomes(self, batch: RemoteBatch, name: str, size: int) -> dict[str, Outcome]:
        outcomes: dict[str, Outcome] = {}
        # The batch's `results_url` is not followed, because the key must go to no other address.
        async with self._request("GET", f"{self.path}/{batch.id}/results") as response:
            for count, text in enumerate(await self._lines(response)):
                line = _decode_line(text)
                outcomes[line.custom_id] = _outcome(line.result)
                if count % 1000 == 0:
                    await anyio.lowlevel.checkpoint()
        return outcomes

    def _parse(self, data: Json) -> RemoteBatch:
        return RemoteBatch(
            data["id"],
            datetime.fromisoformat(data["created_at"]).timestamp(),
            has_ended=data["processing_status"] == "ended",
            is_cancelled=data.get("cancel_initiated_at") is not None,
            data=data,
        )


def _outcome(result: _Result) -> Outcome:
    if result.type == "succeeded":
        return bytes(result.message)
    if result.type in ("expired", "canceled"):
        return NotRun("expired" if result.type == "expired" else "cancelled")
    return error_from_body(result.error)
