"""Opening and closing one replica."""

from __future__ import annotations

import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
from anyio.lowlevel import checkpoint

from .._journal.local import on_release, timer_keepers
from .._launch.runner import Runnable
from .._support.concurrency import run_to_end, task_group
from ..errors import StoreError
from ._errors import cancelled, closed
from ._poller import BUSY_INTERVAL, Poller
from ._replica import Replica, Settings
from ._reports import log
from ._sending import Sender
from ._supervisor import Supervisor

_SHUT_DOWN = "the actors shut down"


class Hosting:
    """The parts of one open `Actors`."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self.replica = supervisor, supervisor.replica
        self.poller = Poller(supervisor)
        self.sender = Sender(supervisor, self.poller)

    async def drain(self) -> None:
        """Wait until the agent has no mail that is due and can run, in any process."""
        replica = self.replica
        await checkpoint()
        while not replica.is_closed:
            while self._is_working() and not replica.is_closed:
                await replica.changed.wait()
            with suppress(StoreError):  # The mail is still there when the store comes back.
                await self.poller.count_backlog()
                if not (self._is_working() or replica.backlog):
                    return
            if not self._is_working():
                await anyio.sleep(BUSY_INTERVAL)

    def _is_working(self) -> bool:
        return bool(self.supervisor.actors or self.replica.reports.pending)

    async def wind_down(self, timeout: float | None) -> None:
        """Hand over to another replica. For as long as there is none, work through the mail."""
        replica = self.replica
        self.sender.is_closing = replica.host.leaving = True
        limit = math.inf if timeout is None else timeout
        if replica.mailboxes.durable:  # The next process to open the store will go on.
            replica.stop_at = anyio.current_time() + limit * 2 / 3
        with anyio.move_on_after(limit):
            with suppress(StoreError):
                await self.poller.beat()
                await self._finish_mail()
            while self.supervisor.running:
                await replica.changed.wait()

    async def _finish_mail(self) -> None:
        while True:
            while self.supervisor.running or (self._is_working() and not self.replica.hands_over):
                with anyio.move_on_after(1):  # The time to hand over may come unannounced.
                    await self.replica.changed.wait()
            await self.poller.count_backlog()
            if not (
                self._has_mail_to_finish()
                or self.supervisor.running
                or self.replica.reports.pending
            ):
                return
            if not self.supervisor.running:
                await anyio.sleep(BUSY_INTERVAL)

    def _has_mail_to_finish(self) -> bool:
        replica, runnable = self.replica, self.poller.runnable
        if not replica.hands_over:
            return bool(runnable or self.supervisor.actors)
        return any(
            one.row.thread_id in runnable and one.row.due <= time.time()
            for id, one in replica.envelopes.items()
            if not replica.leaves_to_others(id)
        )

    async def leave(self) -> None:
        """End what would be lost or that somebody waits for. All else stays in the store."""
        replica, mailboxes = self.replica, self.replica.mailboxes
        rows = {id: one.row for id, one in replica.envelopes.items() if one.is_attached}
        try:
            if not mailboxes.durable:
                if not replica.has_successor:
                    due = await mailboxes.find("due", replica.agent.name, None, 2**31)
                    peers = {peer.id for peer in replica.peers}
                    rows |= {row.id: row for row in due if row.keeper not in peers}
                now = time.time()
                bound = [one.row for one in replica.envelopes.values() if one.is_bound]
                rows |= {row.id: row for row in bound if row.due <= now}
            for row in rows.values():
                await replica.stop(row.thread_id, [row.id], _SHUT_DOWN, force=True)
            await mailboxes.leave(replica.host)
        except StoreError as error:
            log.warning("The actors have closed, and could not tell their store. %s", error)
        finally:
            while replica.stops_under_way:  # What they end has yet to be reported.
                await replica.changed.wait()
            replica.has_left = True
            for id, waiter in [*replica.waiters.items()]:
                why = cancelled(waiter.thread_id, _SHUT_DOWN) if id in rows else closed(id)
                waiter.finish(None, why)
            self.poller.close()
            replica.changed.notify()


@asynccontextmanager
async def hosting(
    agent: Runnable, settings: Settings, shutdown_timeout: float | None
) -> AsyncIterator[Hosting]:
    async with task_group() as reporters:
        replica, host = Replica(agent, settings, reporters), None
        try:
            async with task_group() as tasks:
                host = Hosting(Supervisor(replica, tasks))
                await host.poller.beat()
                tasks.start_soon(host.poller.run, name="enfold poller")
                timer_keepers(agent.store).append(replica)
                try:
                    with on_release(agent.store, host.supervisor.wake_if_set_aside):
                        yield host
                        await host.wind_down(shutdown_timeout)
                finally:
                    timer_keepers(agent.store).remove(replica)
                    replica.is_closed = True
                    replica.reports.hurry()
                    tasks.cancel_scope.cancel()
        finally:
            if host is not None:
                await run_to_end(host.leave)  # or senders would wait, and failures go unreported
