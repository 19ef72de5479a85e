"""Where a shared limit lives, and the connection to it."""

from __future__ import annotations

import logging
import os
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
logger = logging.getLogger("enfold.rate_limit")


class RedisBackend:
    """Keeps a `RateLimit`'s counts in Redis or Valkey. All that use one `name` share them.

    When the server gives no answer within `timeout` seconds, `on_outage` decides: with "local"
    each process applies the limits by itself, and with "error" calls raise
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
        self._token = os.urandom(8).hex()
        self._down_until = 0.0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_token": os.urandom(8).hex(), "_down_until": 0.0}


class Refused(LimiterUnavailableError):
    """The credentials are wrong. That will not pass, so it is never treated as an outage."""


class Connection:
    """One socket, opened on first use and again after a failure. It keeps its leases alive."""

    def __init__(self, backend: RedisBackend, tasks: anyio.abc.TaskGroup) -> None:
        self.backend = backend
        self.identity = f"{backend._token}:{os.getpid()}"  # a fork copies the token
        self.leases: dict[str, Sequence[str]] = {}  # the keys of each
        self._tasks = tasks
        self._opening = anyio.Lock(fast_acquire=True)
        self._client: Redis[str] | None = None
        self._broken = anyio.Event()

    async def run(self, script: str, keys: Sequence[str], **arguments: Any) -> Any:
        """Run a script once: a second try might charge twice."""
        from coredis.exceptions import AuthenticationError, AuthorizationError, RedisError

        backend = self.backend
        if now() < backend._down_until:
            raise LimiterUnavailableError(f"Redis at {backend._address} is down.")
        client = await self._open()
        try:
            with anyio.fail_after(backend.timeout):
                reply = await client.eval(script, [*keys], [msgspec.json.encode(arguments)])
        except (AuthenticationError, AuthorizationError) as error:
            raise Refused(
                f"Redis at {backend._address} refused this user ({type(error).__name__}). Check "
                "the credentials in the URL, and that they allow EVAL on the keys enfold:*."
            ) from None
        except (RedisError, OSError, anyio.BrokenResourceError, anyio.ClosedResourceError) as error:
            problem = f"Redis at {backend._address} is down ({type(error).__name__}: {error})."
            if not backend._down_until:
                logger.warning(
                    "%s on_outage=%r applies to %s.", problem, backend.on_outage, backend.name
                )
            backend._down_until = now() + _RECONNECT_AFTER
            if client is self._client:  # a pool that was interrupted midway may have no room left
                self._client = None
                self._broken.set()
            raise LimiterUnavailableError(problem) from error
        if backend._down_until:
            backend._down_until = 0.0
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

    async def renew_leases(self) -> None:
        while True:
            await anyio.sleep(self.backend.lease / 3)
            by_keys: dict[Sequence[str], list[str]] = {}
            for lease, keys in self.leases.items():
                by_keys.setdefault(keys, []).append(lease)
            for keys, leases in by_keys.items():
                with suppress(LimiterUnavailableError):
                    await self.run(
                        _scripts.RENEW, keys, leases=leases, lease_time=self.backend.lease
                    )


@asynccontextmanager
async def connect(backend: RedisBackend) -> AsyncIterator[Connection]:
    # Shields the socket from a cancelled run, whose calls still have slots to give back.
    keep_open = anyio.CancelScope(shield=True)
    made: list[Connection] = []
    ready = anyio.Event()

    async def keep() -> None:
        with keep_open:
            async with task_group() as tasks:
                made.append(Connection(backend, tasks))
                ready.set()
                await made[0].renew_leases()

    async with task_group() as group:
        try:
            group.start_soon(keep)  # a cancelled `start` would wait for the shielded task forever
            await ready.wait()
            yield made[0]
        finally:
            keep_open.cancel()
