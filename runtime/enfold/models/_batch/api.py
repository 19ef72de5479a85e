"""What the batch APIs have in common, and their HTTP. Each method makes one attempt."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import ClassVar, Literal
from urllib.parse import urlencode, urlsplit

from msgspec import Struct

from ..._support.concurrency import run_to_end
from ...errors import ModelError
from .._common import http
from .._common.failures import as_profile_says
from .._common.remote import RemoteModel
from .._common.wire import Json, decode_object
from .._transport import Response, open_transport


class RemoteBatch(Struct, frozen=True):
    """A batch as the provider shows it. `created` is on the provider's clock."""

    id: str
    created: float
    has_ended: bool
    is_cancelled: bool
    data: Json


class NotRun(Struct, frozen=True):
    """A request that the provider did not run or bill, so that another batch may take it."""

    reason: Literal["expired", "cancelled", "queue_full", "batch_refused"]
    detail: str = ""


Outcome = bytes | ModelError | NotRun


def custom_id(name: str, number: int) -> str:
    """What the provider knows a request by: our name for its batch, and its place there."""
    return f"{name}-{number}"


class BatchAPI(ABC):
    max_requests: ClassVar[int]
    max_bytes: ClassVar[int]
    path: ClassVar[str]
    cursor: ClassVar[str]

    def __init__(self, model: RemoteModel) -> None:
        self.model = model
        self.has_answered = False

    @abstractmethod
    async def prepare(self, name: str, bodies: Sequence[bytes]) -> bytes:
        """The request that creates a batch. Nothing that is done here costs money."""

    @abstractmethod
    async def is_named(self, batch: RemoteBatch, name: str, size: int) -> bool | None:
        """Whether this is the batch that was prepared under `name`. None: too early to tell."""

    @abstractmethod
    async def outcomes(self, batch: RemoteBatch, name: str, size: int) -> dict[str, Outcome]:
        """What became of the requests of a batch that has ended, by `custom_id`."""

    @abstractmethod
    def _parse(self, data: Json) -> RemoteBatch: ...

    async def create(self, prepared: bytes) -> RemoteBatch:
        return await self._batch("POST", self.path, prepared)

    async def get(self, id: str) -> RemoteBatch:
        return await self._batch("GET", f"{self.path}/{id}")

    async def cancel(self, id: str) -> None:
        await self._batch("POST", f"{self.path}/{id}/cancel")

    async def newest_time(self) -> float:
        """When the account's latest batch was created. No later batch has an earlier time."""
        batches, _ = await self._page({"limit": "1"})
        return batches[0].created if batches else 0.0

    async def created_since(self, time: float) -> list[RemoteBatch]:
        """The account's batches from that time on. Both providers list the newest first."""
        found: list[RemoteBatch] = []
        query = {"limit": "100"}
        while True:
            batches, has_more = await self._page(query)
            found += [batch for batch in batches if batch.created >= time]
            if not has_more or not batches or batches[-1].created < time:
                return found
            query[self.cursor] = batches[-1].id

    async def _page(self, query: dict[str, str]) -> tuple[list[RemoteBatch], bool]:
        async with self._request("GET", self.path, query=urlencode(query)) as response:
            page = await self._json(response)
            return [*map(self._parse, page["data"])], page["has_more"]

    async def _batch(self, method: str, path: str, body: bytes = b"") -> RemoteBatch:
        async with self._request(method, path, body) as response:
            return self._parse(await self._json(response))

    async def _json(self, response: Response) -> Json:
        return decode_object(await http.read_all(response, self.model.timeout))

    @staticmethod
    async def _lines(response: Response) -> list[bytes]:
        """The lines of a file of results, which may be far larger than any single reply."""
        chunks = []
        while chunk := await response.receive():
            chunks.append(chunk)
        return [line for line in b"".join(chunks).split(b"\n") if line.strip()]

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: bytes = b"", *, query: str = "", body_type: str = ""
    ) -> AsyncIterator[Response]:
        """A good response. If the block trips over its content, that is a `BadReplyError`."""
        model, url = self.model, self.model.url_for(path)
        if query:
            url += ("&" if "?" in url else "?") + query
        origin = "{0.scheme}://{0.netloc}".format(urlsplit(url))
        headers: dict[str, str] = {}
        # These requests are too far apart for a connection to stay open between them.
        transport = open_transport(origin)
        try:
            headers = await model.headers_for(url, body)
            headers["content-type"] = body_type or headers["content-type"]
            timeouts = model.timeout, model.connect_timeout
            response = await transport.post(url, headers, body, *timeouts, method)
            async with aclosing(response):
                if response.status >= 300:
                    raise await http.error_of(response, model.timeout)
                try:
                    yield response
                except http.MALFORMED as error:
                    raise http.unreadable(error) from None
            self.has_answered = True
        except ModelError as error:
            failure = as_profile_says(error, model.traits)
            error.args = failure.args = (f"{method} {model.base_url}{path}: {error}",)
            for one in {
                error,
                failure,
            }:  # The first stays as the context, so it is masked too.
                http.label(one, model.id, headers)
            raise failure from error.__cause__
        finally:
            await run_to_end(transport.aclose)  # A cancelled call must not leak its socket.
