"""A client's retry of a message that got 429 after its thread had recorded it.

A rate limit stops a run at a model call, when the message is stored already and
tools may have run. The retry therefore resumes that run, and does not start another.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from hashlib import sha256
from typing import TYPE_CHECKING

from .._values.schema import to_json
from ..errors import RejectedError
from ..messages import UserMessage
from ..threads import Threads

if TYPE_CHECKING:
    from ._agent import RunRequest

REMEMBERED_THREADS = 10_000


class Retries:
    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._rejected: OrderedDict[str, bytes] = OrderedDict()  # a request's digest, by thread

    @asynccontextmanager
    async def resuming(self, key: str, request: RunRequest) -> AsyncIterator[RunRequest]:
        """Give what to run in place of `request`, and remember `request` if that gets 429."""
        repeated = await self._is_recorded(request)
        self._rejected.pop(key, None)
        try:
            yield request.as_resume() if repeated else request
        except RejectedError as error:
            if error.status == 429 and request.messages is not None:
                self._rejected[key] = _digest(request)
                if len(self._rejected) > REMEMBERED_THREADS:
                    self._rejected.popitem(last=False)
            raise

    async def _is_recorded(self, request: RunRequest) -> bool:
        """Whether this is the request that last got 429, and its thread has what it sent."""
        key = request.key
        if key is None or key not in self._rejected or self._rejected[key] != _digest(request):
            return False
        thread = await self._threads.get(key)
        if thread is None or thread.status != "unfinished":
            return False
        # A hook may have rejected the message before it was stored. Resuming would then lose it.
        sent = [one.content for one in request.messages or () if isinstance(one, UserMessage)]
        stored = [one.content for one in thread.messages if isinstance(one, UserMessage)]
        return bool(sent) and stored[-len(sent) :] == sent


def _digest(request: RunRequest) -> bytes:
    return sha256(to_json([request.messages, request.state])).digest()
