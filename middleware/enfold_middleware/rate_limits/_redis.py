"""Where a shared limit lives, and the connection to it."""

from __future__ import annotations

import logging
import os
from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import urlsplit

import anyio
import anyio.abc
import msgspec

from enfold import needs_extra, task_group

from .._clock import now
from .._options import check_numbers, one_of
from . import _scripts
from ._errors import LimiterUnavailableError

if TYPE_CHECKING:
    from coredis import Redis

_RECONNECT_AFTER = 1.0
_HEARTBEAT = 1.0
_HEARTBEAT_IN_OUTAGE = 0.2
logger = logging.getLogger("enfold.rate_limit")


class RedisBackend:
    """Keeps a `RateLimit`'s counts in Redis or Valkey. All that use one `name` share them.

    When the server gives no answer within `timeout` seconds, `on_outage` decides: with "local"
    each process keeps to its last known share of the limits, and with "error" calls raise
    `LimiterUnavailableError`. The slots of a process that died come free after `lease` seconds.
    """

    def __init__(
        self,
        url: str,
        *,
        name: str,
        on_outage: Literal["local", "error"] = "local",
        timeout: float = 2.0,
        lease: float = 30.0,
    ) -> None:
        parts = urlsplit(url)
        if not ((parts.scheme in ("redis", "rediss") and parts.hostname) or parts.scheme == "unix"):
            raise ValueError("The URL needs a scheme and a host, as in redis://localhost:6379.")
        if not name or not isinstance(name, str):
            raise ValueError('name tells this limit from others, as in name="openai-production".')
        one_of("on_outage", on_outage, "local", "error")
        check_numbers(timeout=timeout, lease=lease, none=False)
        with needs_extra("redis"):
            import coredis  # noqa: F401 - here, because importing it would stall a running loop
        self.name, self.on_outage, self.timeout, self.lease = name, on_outage, timeout, lease
        self._url = url
        self._address = parts.netloc.rpartition("@")[2] or parts.path  # without the password


class CredentialsError(LimiterUnavailableError):
    """The credentials are wrong. That will not pass, so it is never treated as an outage."""


class Membership:
    """What one process knows of a shared limit. It is kept when a connection closes."""

    def __init__(self) -> None:
        self._token = os.urandom(8).hex()
        self.members = 0
        """How many processes used the limit when the server last answered; zero before that."""
        self.clock_offset: float | None = None
        """The server's time, less ours."""
        self.down_until = 0.0
        self.ended: OrderedDict[str, tuple[str, float]] = OrderedDict()
        """Leases that the server may still count: the key of each, and when it expires there."""

    @property
    def identity(self) -> str:
        return f"{self._token}:{os.getpid()}"  # A fork copies the token.


class Connection:
    """One socket, opened on first use and again after a failure. It keeps its leases alive."""

    def __init__(
        self, backend: RedisBackend, member: Membership, tasks: anyio.abc.TaskGroup
    ) -> None:
        self.backend, self.member = backend, member
        self.prefix = f"enfold:limit:{backend.name}"
        self.leases: dict[str, str] = {}  # those in use, and the key of each
        self._renew_at = now() + backend.lease / 3
        self._probing = False
        self._tasks = tasks
        self._opening = anyio.Lock(fast_acquire=True)
        self._client: Redis[str] | None = None
        self._broken = anyio.Event()

    async def run(self, script: str, keys: Sequence[str], **arguments: Any) -> Any:
        """Run a script once: a second try might charge twice."""
        self._raise_if_down()
        return await self._send(script, keys, **arguments)

    async def ask(self, script: str, keys: Sequence[str], **arguments: Any) -> list[Any]:
        """Run a script that also reports on the members, and return the rest of its answer."""
        self._raise_if_down()
        await self._renew()
        offset = self.member.clock_offset
        deadline = 0 if offset is None else now() + offset + self.backend.timeout
        return self._learn(await self.run(script, keys, deadline=deadline, **arguments))

    def end_later(self, lease: str, key: str) -> None:
        """The server may count this lease, and cannot be told just now that it is over."""
        ended = self.member.ended
        ended[lease] = key, now() + 2 * self.backend.lease
        while next(iter(ended.values()))[1] < now():
            ended.popitem(last=False)

    def _raise_if_down(self) -> None:
        down_until = self.member.down_until
        if down_until and (self._probing or now() < down_until):
            raise LimiterUnavailableError(f"Redis at {self.backend._address} is down.")

    def _learn(self, answer: list[Any]) -> list[Any]:
        self.member.members, milliseconds, *rest = answer
        self.member.clock_offset = milliseconds / 1000 - now()
        return rest

    async def _send(self, script: str, keys: Sequence[str], **arguments: Any) -> Any:
        from coredis.exceptions import AuthenticationError, AuthorizationError, RedisError

        backend, member = self.backend, self.member
        arguments |= {"member": member.identity, "lease_time": backend.lease}
        client = await self._open()
        try:
            with anyio.fail_after(backend.timeout):
                reply = await client.eval(script, [*keys], [msgspec.json.encode(arguments)])
        except (AuthenticationError, AuthorizationError) as error:
            raise CredentialsError(
                f"Redis at {backend._address} refused this user ({type(error).__name__}). Check "
                "the credentials in the URL, and that they allow EVAL on the keys enfold:*."
            ) from None
        except (RedisError, OSError, anyio.BrokenResourceError, anyio.ClosedResourceError) as error:
            problem = f"Redis at {backend._address} is down ({type(error).__name__}: {error})."
            if not member.down_until:
                logger.warning(
                    "%s on_outage=%r applies to %s.", problem, backend.on_outage, backend.name
                )
            member.down_until = now() + _RECONNECT_AFTER
            self._renew_at = 0.0  # The server may lose leases, and miss new ones.
            if client is self._client:  # a pool that was interrupted midway may have no room left
                self._client = None
                self._broken.set()
            raise LimiterUnavailableError(problem) from error
        except RuntimeError:
            if client is self._client:
                raise
            # Another call found the server down, and closed the pool while this one waited for it.
            raise LimiterUnavailableError(f"Redis at {backend._address} is down.") from None
        if member.down_until:
            member.down_until = 0.0
            logger.warning("Redis at %s is back, and %s is shared.", backend._address, backend.name)
        return reply

    async def _open(self) -> Redis[str]:
        async with self._opening:
            if self._client is None:
                await self._tasks.start(self._hold_client)
            assert self._client is not None
            return self._client

    async def _hold_client(self, task_status: anyio.abc.TaskStatus[None]) -> None:
        from coredis import Redis
        from coredis.retry import NoRetryPolicy

        broken = self._broken = anyio.Event()
        async with Redis.from_url(
            self.backend._url,
            decode_responses=True,
            retry_policy=NoRetryPolicy(),
            max_connections=1,  # commands are pipelined, and arrive in order
        ) as self._client:
            task_status.started()
            await broken.wait()

    async def send_heartbeats(self) -> None:
        """Stay a member, renew the leases, and in an outage look for the server's return."""
        pause = _HEARTBEAT if self.member.members or self.member.down_until else 0.0
        while True:
            await anyio.sleep(min(pause, self.backend.lease / 3))
            with suppress(LimiterUnavailableError):
                self._probing = True
                try:
                    self._learn(await self._send(_scripts.HEARTBEAT, [f"{self.prefix}:members"]))
                finally:
                    self._probing = False
                await self._renew()
            pause = _HEARTBEAT_IN_OUTAGE if self.member.down_until else _HEARTBEAT

    async def _renew(self) -> None:
        """Tell the server which leases are over and, when it is time, which are in use."""
        live, ended = {}, dict(self.member.ended)
        if now() >= self._renew_at:
            live, self._renew_at = dict(self.leases), now() + self.backend.lease / 3
        if not (live or ended):
            return
        keys = [*live.values(), *(key for key, _ in ended.values())]
        try:
            await self.run(_scripts.RENEW, keys, leases=[*live, *ended], live=len(live))
        except LimiterUnavailableError:
            self._renew_at = 0.0
            raise
        finally:
            # A lease that ended during the renewal may have been added again, so end it once more.
            for lease in live.keys() - self.leases.keys():
                self.end_later(lease, live[lease])
        for lease in ended:
            self.member.ended.pop(lease, None)


@asynccontextmanager
async def connect(backend: RedisBackend, member: Membership) -> AsyncIterator[Connection]:
    # Shields the socket from a cancelled run, whose calls still have slots to give back.
    keep_open = anyio.CancelScope(shield=True)
    made: list[Connection] = []
    ready = anyio.Event()

    async def keep() -> None:
        with keep_open:
            async with task_group() as tasks:
                made.append(Connection(backend, member, tasks))
                ready.set()
                await made[0].send_heartbeats()

    async with task_group() as group:
        try:
            group.start_soon(keep)  # a cancelled `start` would wait for the shielded task forever
            await ready.wait()
            yield made[0]
        finally:
            keep_open.cancel()
