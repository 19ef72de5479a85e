"""A psycopg connection that gives up at a deadline.

A frozen server enforces no `statement_timeout`, and its kernel still answers TCP's keep-alives.
Only the client can end such a wait.
"""

from __future__ import annotations

import math
import threading
import time
from concurrent.futures import Future
from typing import Any

import psycopg


class Connection(psycopg.Connection[Any]):
    deadline = math.inf
    """On the clock of `time.monotonic`. After a `TimeoutError`, close the connection."""

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        """psycopg waits here for each exchange with the server."""
        try:
            return super().wait(gen, interval, timeout=_time_left(self.deadline))
        except psycopg.OperationalError:
            if time.monotonic() < self.deadline:
                raise
        raise TimeoutError


def connect(settings: dict[str, Any], deadline: float) -> Connection:
    """Connect on another thread: `connect_timeout` is 2 s at least, and leaves out the DNS."""
    timeout = _time_left(deadline)
    made: Future[Connection] = Future()

    def attempt() -> None:
        try:
            made.set_result(Connection.connect(autocommit=True, **settings))
        except Exception as error:
            made.set_exception(error)

    threading.Thread(target=attempt, name="enfold connect", daemon=True).start()
    try:
        connection = made.result(timeout)
    except TimeoutError:
        made.add_done_callback(_close_unused)
        raise
    connection.deadline = deadline
    return connection


def _close_unused(made: Future[Connection]) -> None:
    if made.exception() is None:
        made.result().close()


def _time_left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left
