"""A PostgreSQL connection that sends statements in batches, and gives up at a deadline.

It uses libpq's pipeline mode through `psycopg.pq`, where a statement costs a fraction of what it
does through a cursor. Only the unnamed statement is prepared, and only for one batch, so nothing
stays in the session and any connection pooler will do.

A frozen server enforces no `statement_timeout`, and its kernel still answers TCP's keep-alives.
Only the client can end such a wait.
"""

from __future__ import annotations

import itertools
import selectors
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from operator import attrgetter
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import DiagnosticField, ExecStatus, Format
from psycopg.pq.abc import PGresult

_TEXT, _BINARY = int(Format.TEXT), int(Format.BINARY)
_FAILED = int(ExecStatus.FATAL_ERROR)

# The server frees the locks of a frozen client only if the last thing that it got was a sync. libpq
# sends its buffer unasked at 8 KB, so a sync goes before each statement that would fill it.
_SYNC_BEFORE = 7000


class Statement:
    """It is sent when its result, or that of another, is first asked for."""

    __slots__ = ("_connection", "formats", "result", "size", "text", "values")

    def __init__(self, connection: Connection, text: bytes, values: Sequence[object]) -> None:
        self._connection, self.text, self.size = connection, text, 40
        self.result: PGresult | None = None
        # The server knows each value's type from its place in the statement.
        self.values: list[bytes | None] = []
        self.formats: list[int] = []
        for value in values:
            if isinstance(value, int):
                data, format = b"%d" % value, _TEXT
            elif isinstance(value, str):
                data, format = value.encode(), _BINARY  # as text, it would be cut at a NUL
            elif isinstance(value, bytes) or value is None:
                data, format = value or b"", _BINARY
            else:
                raise TypeError(f"a {type(value).__name__} cannot be stored")
            self.values.append(None if value is None else data)
            self.formats.append(format)
            self.size += 6 + len(data)

    @property
    def rowcount(self) -> int:
        return self._result().command_tuples or 0

    def fetchone(self) -> Any:
        return next(iter(self.fetchall()), None)

    def fetchall(self) -> list[Any]:
        return self._connection.rows_of(self._result())

    def _result(self) -> PGresult:
        if self.result is None:
            self._connection.flush()
        assert self.result is not None
        return self.result


class Connection:
    def __init__(self, connection: psycopg.Connection[Any], deadline: float) -> None:
        self.deadline = deadline
        """On the clock of `time.monotonic`. After a `TimeoutError`, close the connection."""
        self._connection, self._pq = connection, connection.pgconn
        self._loader = Transformer(connection)
        self._lanes: dict[object, list[Statement]] = {}
        self._selector = selectors.DefaultSelector()
        self._socket = self._pq.socket
        self._selector.register(self._socket, selectors.EVENT_READ)

    def queue(self, text: bytes, values: Sequence[object], lane: object) -> Statement:
        """Statements keep their order within a lane, but not between lanes."""
        statement = Statement(self, text, values)
        self._lanes.setdefault(lane, []).append(statement)
        return statement

    def drop_queued(self) -> None:
        self._lanes = {}

    def flush(self) -> None:
        """Send what is queued, and read all of the results. Raise the first error among them."""
        lanes, self._lanes = self._lanes, {}
        statements = [
            statement
            for abreast in itertools.zip_longest(*lanes.values())
            for statement in sorted(filter(None, abreast), key=attrgetter("text"))
        ]
        for is_large, some in itertools.groupby(statements, lambda one: one.size > _SYNC_BEFORE):
            _time_left(self.deadline)
            if is_large:
                self._run_singly(some)
            else:
                self._receive(self._send(some))

    def _send(self, statements: Iterable[Statement]) -> list[Statement | None]:
        """Return what each result will belong to. Equal neighbours are parsed and planned once."""
        pq, size = self._pq, 0
        expected: list[Statement | None] = []

        def make_room(more: int) -> None:
            nonlocal size
            if size and size + more > _SYNC_BEFORE:
                pq.pipeline_sync()
                expected.append(None)
                size = 0
            size += more

        pq.enter_pipeline_mode()
        for text, equal in itertools.groupby(statements, attrgetter("text")):
            make_room(len(text) + 10)
            pq.send_prepare(b"", text)
            expected.append(None)
            for statement in equal:
                make_room(statement.size)
                pq.send_query_prepared(b"", statement.values, statement.formats, _BINARY)
                expected.append(statement)
        pq.pipeline_sync()
        return [*expected, None]

    def _run_singly(self, statements: Iterable[Statement]) -> None:
        """Outside a pipeline, libpq sends a sync in the same call as the statement."""
        self._pq.exit_pipeline_mode()
        for text, equal in itertools.groupby(statements, attrgetter("text")):
            self._pq.send_prepare(b"", text)
            self._receive([None])
            for statement in equal:
                started = time.monotonic()
                self._pq.send_query_prepared(b"", statement.values, statement.formats, _BINARY)
                self._receive([statement])
                # On a slow link, large entries must not use up each other's time.
                self.deadline += time.monotonic() - started

    def _receive(self, expected: list[Statement | None]) -> None:
        failure = None
        try:
            self._finish_sending()
            for statement in expected:
                while (result := self._next_result()) is None:  # which ends each statement's
                    if self._connection.closed:
                        raise psycopg.OperationalError("the connection is lost")
                if result.status == _FAILED:
                    failure = failure or _error_of(result)
                elif statement is not None:
                    statement.result = result
            self._next_result()
        except psycopg.OperationalError:
            if failure is None:  # else the server has said why it hung up
                raise
        if failure is not None:
            raise failure

    def _finish_sending(self) -> None:
        if self._pq.flush():
            # The server stops reading while nobody takes its answers, so those are read too.
            self._selector.modify(self._socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            while self._pq.flush():
                self._wait()
            self._selector.modify(self._socket, selectors.EVENT_READ)

    def _next_result(self) -> PGresult | None:
        while self._pq.is_busy():
            self._wait()
        return self._pq.get_result()

    def _wait(self) -> None:
        # TLS may have read ahead, which the socket does not show.
        self._selector.select(min(_time_left(self.deadline), 0.1))
        self._pq.consume_input()

    def rows_of(self, result: PGresult) -> list[Any]:
        if not (count := result.ntuples):
            return []
        self._loader.set_pgresult(result)
        rows = self._loader.load_rows(0, count, tuple)
        self._loader.set_pgresult(None)  # an idle connection must not keep entries in memory
        return rows

    def close(self) -> None:
        self._lanes = {}
        self._selector.close()
        self._connection.close()


def _error_of(result: PGresult) -> psycopg.Error:
    state = (result.error_field(DiagnosticField.SQLSTATE) or b"").decode()
    message = result.error_field(DiagnosticField.MESSAGE_PRIMARY) or result.error_message
    try:
        kind = psycopg.errors.lookup(state)
    except KeyError:
        kind = psycopg.DatabaseError if state else psycopg.OperationalError
    return kind(message.decode(errors="replace"))


def connect(settings: dict[str, Any], deadline: float) -> Connection:
    """Connect on another thread: `connect_timeout` is 2 s at least, and leaves out the DNS."""
    timeout = _time_left(deadline)
    made: Future[Connection] = Future()

    def attempt() -> None:
        try:
            made.set_result(Connection(psycopg.connect(autocommit=True, **settings), deadline))
        except Exception as error:
            made.set_exception(error)

    threading.Thread(target=attempt, name="enfold connect", daemon=True).start()
    try:
        return made.result(timeout)
    except TimeoutError:
        made.add_done_callback(_close_unused)
        raise


def _close_unused(made: Future[Connection]) -> None:
    if made.exception() is None:
        made.result().close()


def _time_left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left
