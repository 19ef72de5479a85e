"""Finding out whether the provider has a batch whose id never reached the record."""

from __future__ import annotations

from collections.abc import Container
from math import inf

import anyio

from .api import BatchAPI, RemoteBatch
from .record import Submission

# The provider may still be reading the request, or its list may lag. So a batch has this many
# poll intervals to appear.
_GRACE = 4


class Search:
    """Call `look` until it finds the batch, or until `is_over` says that there is none."""

    def __init__(self, api: BatchAPI, submission: Submission, poll_interval: float) -> None:
        self.is_over = False
        self._api, self._submission = api, submission
        self._deadline = anyio.current_time() + _GRACE * poll_interval
        self._latest = inf  # No batch that was created after this time can be the one.
        self._ruled_out: set[str] = set()

    async def look(self, known: Container[str | None]) -> RemoteBatch | None:
        """`known` are the ids of our other batches."""
        one, is_late = self._submission, anyio.current_time() >= self._deadline
        batches = await self._api.created_since(one.since)
        if is_late and batches:
            self._latest = min(self._latest, batches[0].created)
        is_undecided = False
        for batch in reversed(batches):
            if batch.created > self._latest or batch.id in known or batch.id in self._ruled_out:
                continue
            is_it = await self._api.is_named(batch, one.name, one.size)
            if is_it:
                return batch
            if is_it is None:
                is_undecided = True
            else:
                self._ruled_out.add(batch.id)
        self.is_over = is_late and not is_undecided
        return None
