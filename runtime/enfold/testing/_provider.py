"""A provider on loopback, with limits and faults, in a thread or a process of its own."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from typing import Any, Self

import anyio.from_thread
import anyio.to_thread
import msgspec

from .._support.concurrency import run_to_end
from ..models import OpenAIChat
from ._behaviour import Behaviour, Fault, Stats
from ._models import Answer


class SimulatedProvider:
    """Serves OpenAI's Chat Completions API on 127.0.0.1, inside `with` or `async with`.

    It calls the first tool that it is offered, with the prompt for each string argument, and
    then repeats the last message. `reply` replaces that last text or, as a function of the
    request's JSON, the whole behaviour.

    `latency` comes before the first byte, and may be a range; `chunk_delay` comes between
    streamed words. A request over a limit gets a 429. `burst` is one second's worth of requests
    unless given, and `token_burst` one minute's worth of tokens. `retry_after` is the delay that
    a 429 advises: the true one, none (False), or so many seconds.

    A fault is an HTTP status, "stall", "cut" or "refusal". `faults` maps each to its share of
    the requests, or lists those of the first requests in order, with None for a good one.

    It has OpenAI's and Anthropic's batch APIs too. A batch takes `batch_seconds`, unless
    `batch_expiry` comes first. At most `batch_queue` requests may be in running batches.
    `batch_faults` lists the faults of the first requests that create a batch.

    It serves from a thread. With `process=True` it leaves this process's CPU time alone.
    """

    def __init__(
        self,
        reply: str | Callable[[dict[str, Any]], Answer] | None = None,
        *,
        latency: float | tuple[float, float] = 0.0,
        chunk_delay: float = 0.0,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
        max_concurrent: int | None = None,
        burst: float | None = None,
        token_burst: float | None = None,
        retry_after: bool | float = True,
        faults: Mapping[Fault, float] | Sequence[Fault | None] = (),
        seed: int = 0,
        batch_seconds: float = 0.0,
        batch_expiry: float = 24 * 3600,
        batch_queue: int | None = None,
        batch_faults: Sequence[Fault | None] = (),
        process: bool = False,
    ) -> None:
        self._behaviour = Behaviour(
            reply=reply,
            latency=latency,
            chunk_delay=chunk_delay,
            requests_per_minute=requests_per_minute,
            tokens_per_minute=tokens_per_minute,
            max_concurrent=max_concurrent,
            burst=burst,
            token_burst=token_burst,
            retry_after=retry_after,
            faults=faults,
            seed=seed,
            batch_seconds=batch_seconds,
            batch_expiry=batch_expiry,
            batch_queue=batch_queue,
            batch_faults=batch_faults,
        )
        self._serve = _in_process if process else _in_thread
        self._stack = ExitStack()
        self._port: int | None = None

    def __enter__(self) -> Self:
        if self._port is not None:
            raise RuntimeError("This provider is running already. Make another one.")
        self._port = self._stack.enter_context(self._serve(self._behaviour))
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._port = None
        self._stack.close()

    async def __aenter__(self) -> Self:
        if self._port is not None:
            # The provider is running already, and `__enter__` raises the error for that.
            return self.__enter__()
        # The start runs to its end, so that a cancellation cannot leave a server that nobody owns.
        try:
            return await run_to_end(anyio.to_thread.run_sync, self.__enter__)
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *exc_info: object) -> None:
        await run_to_end(anyio.to_thread.run_sync, self.__exit__)  # stops it when cancelled too

    @property
    def url(self) -> str:
        """The base URL for a client, ending in /v1."""
        return f"http://127.0.0.1:{self._open_port()}/v1"

    def model(self, name: str = "simulated", **options: Any) -> OpenAIChat:
        """A model that calls this provider. `options` are those of `OpenAIChat`."""
        return OpenAIChat(name, base_url=self.url, **options)

    def stats(self) -> Stats:
        """The counts so far. This blocks for one request over loopback."""
        with closing(HTTPConnection("127.0.0.1", self._open_port(), timeout=30)) as connection:
            connection.request("GET", "/stats", headers={"connection": "close"})
            return msgspec.json.decode(connection.getresponse().read(), type=Stats)

    def _open_port(self) -> int:
        if self._port is None:
            raise RuntimeError("The provider is not running. Use it inside `with provider:`.")
        return self._port


@contextmanager
def _in_thread(behaviour: Behaviour) -> Iterator[int]:
    from ._aiohttp_server import serving

    with (
        anyio.from_thread.start_blocking_portal("asyncio") as portal,
        portal.wrap_async_context_manager(serving(behaviour)) as port,
    ):
        yield port


@contextmanager
def _in_process(behaviour: Behaviour) -> Iterator[int]:
    reply = behaviour.reply
    if "<" in getattr(reply, "__qualname__", "") or getattr(reply, "__module__", "") == "__main__":
        raise ValueError(
            "With process=True, `reply` must be text, or a function at the top level of a module "
            "that the other process can import."
        )
    settings = pickle.dumps(behaviour)
    command = [sys.executable, "-m", "enfold.testing", "--child"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipe = subprocess.PIPE
    # The child serves until its input closes, so it cannot outlive this process.
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment) as child:
        assert child.stdin is not None and child.stdout is not None
        try:
            child.stdin.write(settings)
            child.stdin.flush()
            if not (port := child.stdout.readline()):
                raise RuntimeError("The provider's process did not start. Its error is on stderr.")
            yield int(port)
        finally:
            child.kill()
