"""The simulated provider's batches: when their requests run, and what is billed."""

from __future__ import annotations

import hashlib
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import anyio
import msgspec
from aiohttp import web

from ._behaviour import Behaviour, Fault, Meter
from ._completions import Completion, Json
from ._other_apis import Format

Ending = Literal["completed", "expired", "cancelled", "failed"]


@dataclass
class Batch:
    """`results` has a status and a reply, or an error's text, for each request that has run."""

    id: str
    format: Format
    requests: list[tuple[str, Json]]
    fields: Json  # those that only its own API has
    created: float = field(default_factory=time.time)
    results: dict[str, tuple[int, Any]] = field(default_factory=dict)
    reached: int = 0
    cancelled: float | None = None
    ended: float | None = None
    ending: Ending | None = None


class Batches:
    """A batch's requests run evenly over `batch_seconds`, whether or not anyone asks for them."""

    def __init__(self, behaviour: Behaviour, meter: Meter) -> None:
        self.expiry = behaviour.batch_expiry
        self._behaviour, self._meter = behaviour, meter
        self._running: list[Batch] = []
        self._billed: set[bytes] = set()
        self._faults = iter(behaviour.batch_faults)
        self._numbers = itertools.count(1)

    def new_id(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers):08}"

    def next_fault(self) -> Fault | None:
        return next(self._faults, None)

    def has_room(self, size: int) -> bool:
        self.advance()
        limit = self._behaviour.batch_queue
        return limit is None or size + sum(len(one.requests) for one in self._running) <= limit

    def start(self, batch: Batch) -> None:
        self._running.append(batch)
        self._meter.stats.batches += 1

    def cancel(self, batch: Batch) -> None:
        """The batch ends at the next look, so a client first sees that it is being cancelled."""
        batch.cancelled = batch.cancelled or time.time()

    def advance(self) -> None:
        """Run the requests whose time has come."""
        now, seconds = time.time(), self._behaviour.batch_seconds
        for batch in self._running:
            size, age = len(batch.requests), (batch.cancelled or now) - batch.created
            worked = min(age, self.expiry)
            due = size if worked >= seconds else int(size * worked / seconds)
            for id, body in batch.requests[batch.reached : due]:
                self._run(batch, id, body)
            batch.reached = due
            if batch.cancelled:
                batch.ending = "cancelled"
            elif len(batch.results) == size:
                batch.ending = "completed"
            elif age >= self.expiry:
                batch.ending = "expired"
            batch.ended = now if batch.ending else None
        self._running = [batch for batch in self._running if batch.ending is None]

    def _run(self, batch: Batch, id: str, body: Json) -> None:
        fault = self._meter.next_fault()
        if fault == "stall":
            return  # It never runs, so its batch expires.
        if fault not in (None, "refusal"):
            batch.results[id] = fault if isinstance(fault, int) else 500, "An injected fault."
            return
        try:
            if body.get("stream"):
                raise ValueError("A request in a batch cannot be streamed.")
            completion = Completion(batch.format.to_chat(body), self._behaviour, body)
        except Exception as error:  # the request is malformed, or the `reply` function failed
            batch.results[id] = 400, f"Cannot answer this request: {error!r}"
            return
        if fault == "refusal":
            completion.refuse()
        batch.results[id] = 200, batch.format.from_chat(msgspec.json.decode(completion.whole()))
        digest = hashlib.sha256(msgspec.json.encode(body, order="sorted")).digest()
        self._meter.stats.batched += 1
        self._meter.stats.batched_again += digest in self._billed
        self._billed.add(digest)


def page(
    batches: Sequence[Batch], query: Mapping[str, str], cursor: str, show: Callable[[Batch], Json]
) -> Json:
    """One page of a list, with the newest batch first."""
    newest = batches[::-1]
    start = 1 + [batch.id for batch in newest].index(query[cursor]) if cursor in query else 0
    end = start + int(query.get("limit", 20))
    data = [*map(show, newest[start:end])]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"data": data, "has_more": end < len(newest), "first_id": first, "last_id": last}


async def lose_answer(request: web.Request, fault: Fault | None) -> None:
    """After a batch is accepted, these faults keep its id from the client."""
    if fault == "cut" and request.transport is not None:
        request.transport.close()
    if fault == "stall":
        await anyio.sleep_forever()  # cancelled when the client leaves


def json_lines(lines: Sequence[Json]) -> bytes:
    """Both providers warn that results come in any order, so here they come in reverse."""
    return msgspec.json.Encoder().encode_lines(lines[::-1])
