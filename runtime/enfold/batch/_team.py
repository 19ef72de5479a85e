"""The workers that have a batch's agent open, and how its limits are divided among them.

Dask knows nothing of a batch's concurrency or rate limits. So the client checks in with each worker
a few times a second. It tells the worker its part, and collects items that a slow row holds up.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count

import anyio
from anyio.abc import TaskStatus

from .._support.concurrency import task_group
from . import _worker
from ._dask import Dask
from ._items import BatchError
from ._pickling import Codec
from ._share import LEASE, Report, Rows, Terms

_FALSE_STARTS = 3


class _Member:
    def __init__(self, address: str) -> None:
        self.address = address
        self.scope = anyio.CancelScope()
        self.report = Report("opening")
        self.concurrency = 0  # This is the most runs that it has, or has been allowed to start.


class Team:
    def __init__(
        self,
        dask: Dask,
        name: str,
        setup: bytes,
        codec: Codec,
        concurrency: int,
        most_workers: int,
        *,
        own_processes: bool,
        deliver: Callable[[Rows], None],
    ) -> None:
        self._dask, self._name, self._setup, self._codec = dask, name, setup, codec
        self._concurrency, self._most_workers = concurrency, most_workers
        self._own_processes, self._deliver = own_processes, deliver
        self._members: dict[str, _Member] = {}
        # A lost worker's part stays free for ten seconds, since Dask may restart the worker.
        self._sizes: deque[int] = deque([1], maxlen=20)
        self._false_starts = 0  # This many workers in a row were lost as they opened the agent.
        self.preferred: list[str] | None = None  # This is set if the cluster has other workers.
        self.answered: set[int] = set()  # These rows are answered, and their tasks are not over.

    @property
    def size(self) -> int:
        return len(self._members)

    @property
    def _parts(self) -> int:
        return max(1, *self._sizes)

    async def follow(self, *, task_status: TaskStatus[None]) -> None:
        """Take in the workers that join the cluster, and drop those that the scheduler has lost."""
        async with task_group() as tasks:
            for round in count():
                alive = await self._dask.workers()
                for address in self._members.keys() - alive:
                    self._members[address].scope.cancel()
                for address in alive:
                    if address not in self._members and self.size < self._most_workers:
                        self._members[address] = _Member(address)
                        tasks.start_soon(self._attend, self._members[address])
                self._sizes.append(self.size)
                self.preferred = [*self._members] if len(alive) > self.size else None
                if round == 0:
                    task_status.started()
                await anyio.sleep(0.5)

    async def _attend(self, member: _Member) -> None:
        await anyio.lowlevel.checkpoint()  # Let all who join together be counted first.
        with member.scope, suppress(OSError):  # Either way, the worker is lost.
            arguments = self._name, self._setup, Terms(self._parts), self._own_processes
            try:
                await self._dask.call(member.address, _worker.begin, *arguments)
            except ImportError as error:
                raise BatchError(
                    f"The worker {member.address} lacks {error.name}. Install enfold[dask] there."
                ) from error
            while member.report.stage != "closed":
                await self._check_in(member, self._terms(member))
                if member.report.stage == "open":
                    self._false_starts = 0
                await anyio.sleep(max(0.1, 0.01 * self.size))  # All calls pass one scheduler.
        self._false_starts += member.report.stage == "opening"
        if self._false_starts >= _FALSE_STARTS * self._parts:
            raise BatchError("Workers keep dying while they open the agent. See their logs.")
        del self._members[member.address]

    def _terms(self, member: _Member) -> Terms:
        """A worker gets its part only as far as the others have given theirs up."""
        parts, others = self._parts, [one for one in self._members.values() if one is not member]
        place = [*self._members].index(member.address)
        fair = len(range(place, self._concurrency, parts))
        free = self._concurrency - sum(one.concurrency for one in others)
        if any(one.concurrency and (one.report.parts or parts) < parts for one in others):
            free = min(free, member.concurrency)  # Those still have too much of the rate limits.
        if member.report.stage == "opening":
            free = 0  # Or a row that kills the worker would look like a failure to open the agent.
        return Terms(parts, max(0, min(fair, free)), frozenset(self.answered))

    async def _check_in(self, member: _Member, terms: Terms) -> None:
        member.concurrency = max(member.concurrency, terms.concurrency)
        report = await self._dask.call(member.address, _worker.check_in, self._name, terms)
        member.report, member.concurrency = report, max(report.running, terms.concurrency)
        self._deliver(report.items)
        if report.failure is not None:
            error = self._codec.loads(report.failure)
            raise BatchError(
                f"The agent failed on the worker {member.address}. {type(error).__name__}: {error}"
            ) from error

    async def close(self) -> None:
        """Have each worker cancel its runs, and collect the items that it has finished."""
        closing = {address: anyio.CancelScope() for address in self._members}

        async def close(member: _Member) -> None:
            # A worker out of reach closes its agent by itself.
            with closing[member.address], suppress(Exception):
                while member.report.stage != "closed":
                    await self._check_in(member, Terms(self._parts, stop=True))
                    await anyio.sleep(0.02)

        async def skip_lost_workers() -> None:
            with suppress(BatchError):
                while True:
                    await anyio.sleep(0.5)
                    for address in closing.keys() - await self._dask.workers():
                        closing[address].cancel()

        with anyio.move_on_after(LEASE):
            async with task_group() as watching:
                watching.start_soon(skip_lost_workers)
                async with task_group() as tasks:
                    for member in self._members.values():
                        tasks.start_soon(close, member)
                watching.cancel_scope.cancel()
