"""Threads in PostgreSQL."""

from __future__ import annotations

import functools
import itertools
import math
import os
import re
import zlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from .._support.extras import needs_extra
from ..errors import StoreError, StoreFormatError, StoreTimeoutError
from . import _migrations
from ._database import Cursor, Database
from ._sql import SQLStore

if TYPE_CHECKING:
    from ._psycopg import Connection

_FOLDER = "substr(id, 1, position('/' IN id))"
_NOW = "(extract(epoch FROM statement_timestamp()) * 1000)::bigint"
_SETUP_LOCK = int.from_bytes(b"enfold")
_TRY_LOCKS = (
    "SELECT key FROM unnest(?::text::bigint[]) key WHERE NOT pg_try_advisory_xact_lock(key)"
)
# The last two free the rows of a client that has frozen in mid-transaction, or stopped reading.
_TIMEOUTS = "statement_timeout", "idle_in_transaction_session_timeout", "tcp_user_timeout"
# Every statement is written for an index. Statistics cannot show how little of the mail is due, and
# would have the planner read whole tables at each poll.
_OFF = "enable_seqscan", "enable_bitmapscan", "enable_hashjoin", "enable_mergejoin", "jit"


class PostgresStore(SQLStore):
    """Keeps threads in PostgreSQL, for processes on any number of machines.

    Its tables, whose names start with `enfold_`, are made on first use, in the first schema of the
    search path. A lost connection is made again at the next call.

    Args:
        dsn: A `postgresql://` URL or `key=value` pairs, as libpq reads them.
        create: Whether missing tables are made. If not, they are an error, and an older format is
            migrated only at the first write.
        max_connections: The most connections that this store opens, each as the load needs it.
        timeout: Seconds that a read or a write waits for the server, connecting included.
        lease_ttl: Seconds after which a holder that has stopped renewing loses its thread.
        lease_wait: Seconds that a run waits for a thread which another process holds.
    """

    _group = 64  # the locks that the server has room for, by default, for each connection
    _is_concurrent = True

    def __init__(
        self,
        dsn: str,
        *,
        create: bool = True,
        max_connections: int = 8,
        timeout: float = 10.0,
        lease_ttl: float = 20.0,
        lease_wait: float = 30.0,
    ) -> None:
        super().__init__(create=create, timeout=timeout, lease_ttl=lease_ttl, lease_wait=lease_wait)
        if max_connections < 1:
            raise ValueError("max_connections must be at least 1.")
        self._size = max_connections
        self._settings = _parse(dsn)

    def __repr__(self) -> str:
        return f"PostgresStore({_describe(self._settings)!r})"

    def _database(self) -> Database:
        return _Postgres(self._settings, self.create, self.timeout)


def _parse(dsn: str) -> dict[str, Any]:
    with needs_extra("postgres"):
        import psycopg.conninfo

    try:
        settings = psycopg.conninfo.conninfo_to_dict(dsn)
    except (psycopg.Error, UnicodeError):
        settings = None  # libpq's message quotes the DSN, so it must not become the context
    # A bare @ or / in a URL's password spills the rest of it into the host, port or database.
    spilt = re.match(r"\w+://[^@/]*[@/][^?]*@", dsn)
    if settings is None or spilt or not re.fullmatch(r"[\d,]*", str(settings.get("port", ""))):
        raise StoreError(
            "The PostgreSQL DSN cannot be read; it is not shown, as it may hold a password. Write "
            "postgresql://user:password@host:5432/database, with any special character in a part "
            "percent-encoded (@ as %40, / as %2F, % as %25)."
        )
    return settings


def _describe(settings: dict[str, Any]) -> str:
    shown = "service", "host", "hostaddr", "port", "dbname", "user"
    return " ".join(f"{key}={settings[key]}" for key in shown if key in settings)


@functools.lru_cache(maxsize=256)
def _in_dialect(statement: str) -> bytes:
    key = "BIGINT GENERATED ALWAYS AS IDENTITY"
    statement = statement.format(
        now=_NOW,
        folder=_FOLDER,
        key=key,
        bytes="BYTEA",
        greatest="greatest",
        unlocked="FOR UPDATE SKIP LOCKED",
    )
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", statement).encode()


class _Postgres(Database):
    """psycopg's blocking connection, because its async one does not run on trio."""

    def __init__(self, settings: dict[str, Any], create: bool, timeout: float) -> None:
        self.name = f"PostgreSQL ({_describe(settings) or 'default settings'})"
        self._create, self._timeout = create, timeout
        # Each host gets its part of the time, so that a silent one leaves some for the next.
        hosts = str(settings.get("host") or settings.get("hostaddr") or os.environ.get("PGHOST"))
        per_host = math.ceil(timeout / (hosts.count(",") + 1))
        milliseconds = math.ceil(timeout * 1000)
        self._settings = {
            "connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", per_host),
            "fallback_application_name": "enfold",
            # Without these, a server that vanished would be waited for during hours.
            "keepalives_idle": math.ceil(timeout),
            "keepalives_interval": 2,
            "keepalives_count": 3,
            "tcp_user_timeout": milliseconds,
            **settings,
            "client_encoding": "UTF8",
        }
        local = {**dict.fromkeys(_TIMEOUTS, milliseconds), **dict.fromkeys(_OFF, "off")}
        self._configure = "SELECT set_config('lock_timeout', ?, true)" + "".join(
            f", set_config('{name}', '{value}', true)" for name, value in local.items()
        )
        # A writer waits for no lock for long: it lets its own go, and tries again. So it cannot
        # stay in a deadlock, nor make its neighbours wait for a row that they do not need.
        self._lock_timeout = str(min(200, math.ceil(milliseconds / 10)))
        self._connection: Connection | None = None
        self._writing = False

    def begin(self, write: bool, deadline: float, names: Iterable[bytes] = ()) -> set[bytes]:
        import psycopg

        from ._psycopg import connect

        self.is_in_doubt, self._writing = False, write
        keys = {name: _SETUP_LOCK + 1 + zlib.crc32(name) for name in names}
        # Reading with create=False, as `enfold threads` does, must not shut older replicas out.
        wanted = _migrations.FORMAT if write or self._create else 0
        if self._connection is not None and self.format >= wanted:
            self._connection.deadline = deadline
            try:
                return self._start(write, keys)
            except psycopg.Error:
                pass  # it broke while idle, as in a restart, and nothing is lost
        self.close()
        self._connection = connect(self._settings, deadline)
        self._start(False, {})
        self.format = self._read_format()
        if not self.format and not self._create:
            raise StoreError(f"There is no store in {self.name}: it has no enfold tables.")
        while self.format < wanted:
            self._migrate()
        self.execute("COMMIT")
        self.flush()
        return self._start(write, keys)

    def _start(self, gives_way: bool, keys: dict[bytes, int]) -> set[bytes]:
        self.lane = None
        self.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
        self.execute(self._configure, (self._lock_timeout if gives_way else "0",))
        if not keys:
            self.flush()
            return set()
        array = f"{{{','.join(map(str, keys.values()))}}}"
        busy = {key for (key,) in self.execute(_TRY_LOCKS, (array,)).fetchall()}
        return {name for name, key in keys.items() if key in busy}

    def execute(self, statement: str, values: Sequence[object] = ()) -> Cursor:
        assert self._connection is not None
        return self._connection.queue(_in_dialect(statement), values, self.lane)

    def flush(self) -> None:
        assert self._connection is not None
        self._connection.flush()

    def gave_way(self, error: Exception) -> bool:
        return getattr(error, "sqlstate", None) in ("55P03", "40P01")  # lock timeout, deadlock

    def set_format(self, number: int) -> None:
        if number == 1:
            self.execute("CREATE TABLE enfold_format (version INTEGER NOT NULL)")
            self.execute("INSERT INTO enfold_format VALUES (1)")
        else:
            self.execute("UPDATE enfold_format SET version = ?", (number,))

    def refuse(self, name: str, event: str, condition: str, message: str) -> None:
        self.execute(f"DROP FUNCTION IF EXISTS {name} CASCADE")  # and with it, its trigger
        self.execute(
            f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql "
            f"AS $$ BEGIN RAISE EXCEPTION '{message}'; END $$"
        )
        self.execute(
            f"CREATE TRIGGER {name} BEFORE {event} FOR EACH ROW WHEN ({condition}) "
            f"EXECUTE FUNCTION {name}()"
        )

    def commit(self) -> None:
        self.flush()  # first, so that only a failure of the commit itself leaves any doubt
        self.is_in_doubt = self._writing
        self.execute("COMMIT")
        self.flush()
        self.is_in_doubt = False

    def rollback(self) -> None:
        import psycopg

        assert self._connection is not None
        self._connection.drop_queued()
        try:
            self.execute("ROLLBACK")
            self.flush()
        except (psycopg.Error, TimeoutError):
            self.close()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def scrub(self) -> None:
        """Dead rows, the server's log and its backups are beyond a client's reach."""

    def tidy(self) -> None:
        """The server's autovacuum does it."""

    def _read_format(self) -> int:
        """0 if there are no tables yet."""
        found = self.execute(
            "SELECT relname::text FROM pg_class WHERE pg_table_is_visible(oid) "
            "AND relname IN ('enfold_format', 'enfold_threads', 'enfold_entries')"
        ).fetchall()
        if not found:
            return 0
        version = None
        if ("enfold_format",) in found:
            (version,) = self.execute("SELECT max(version) FROM enfold_format").fetchone()
        _migrations.check_format(version or 0, self.name)
        if version is None or len(found) < 3:
            raise StoreFormatError(
                f"The enfold_ tables in {self.name} are incomplete, or another program's. "
                "Restore them from a backup, or give the store a schema of its own."
            )
        return int(version)

    def _migrate(self) -> None:
        """Run the next migration, unless another connection was quicker, and begin anew."""
        self.execute("SELECT pg_advisory_xact_lock(?)", (_SETUP_LOCK,))
        self.format = self._read_format()
        if self.format < _migrations.FORMAT:
            _migrations.migrate(self, self.format + 1)
            self.flush()
            self.format += 1
        self.execute("COMMIT")
        self.flush()
        self._start(False, {})

    def explain(self, error: Exception) -> StoreError:
        """The driver's error is not chained: it, and its frames, hold the password."""
        import psycopg

        if isinstance(error, StoreError):
            return type(error)(*error.args)
        # The server's further lines may quote a row.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        state = getattr(error, "sqlstate", None) or ""
        in_doubt = "The last write may or may not have been kept: read the thread's history."
        if isinstance(error, TimeoutError | psycopg.errors.ConnectionTimeout) or state == "57014":
            message = (
                f"{self.name} failed: no answer in time (timeout={self._timeout:g}). Check that "
                "the server is up and that no transaction locks the enfold tables, or raise the "
                "timeout."
            )
            return StoreTimeoutError(f"{message} {in_doubt}" if self.is_in_doubt else message)
        if state == "53100":
            remedy = "Free some space on the server, then try again."
        elif state == "42501" and 0 < self.format < _migrations.FORMAT:
            remedy = "The store needs an upgrade: open it once as the role that owns its tables."
        elif state == "42501":
            remedy = "Grant this role the enfold tables, and CREATE on the schema for first use."
        elif not isinstance(error, psycopg.OperationalError) or state[:2] not in ("", "08", "57"):
            remedy = ""
        elif self.is_in_doubt:
            remedy = in_doubt
        else:
            remedy = "Check that the server is up and that the DSN is right, then try again."
        return StoreError(f"{self.name} failed: {reason}. {remedy}".rstrip())
