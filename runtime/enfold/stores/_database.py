"""What the SQL stores need of a database."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from ..errors import StoreError


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...


T = TypeVar("T")
Steps = Generator[Cursor, Cursor, T]
"""Work that yields each cursor before it reads it, so that other work can catch up."""


class Undo(Exception):
    """A job refuses after it has changed something, so its transaction must be rolled back."""

    def __init__(self, refusal: StoreError) -> None:
        self.refusal = refusal


class Database(ABC):
    """One blocking connection, made on first use, that belongs to one worker thread."""

    name: str
    """For messages. Never holds a password."""

    erase = "DELETE FROM enfold_entries"
    """The statement that erases entries, up to its WHERE."""

    erase_contents = "DELETE FROM enfold_contents"
    """The same for the bodies, outcomes and events of mail."""

    format = 0
    """As last read. It is behind only while an old store is read with `create=False`."""

    lane: object = None
    """Statements that are executed in different lanes may change places, up to a `flush`."""

    known: dict[bytes, Any]
    """What the open transaction's jobs have read or written under a name that it has locked."""

    is_in_doubt = False
    """Whether a commit of writes has been sent. If that fails, it may still have been made."""

    @property
    def has_mail(self) -> bool:
        return self.format >= 2

    @abstractmethod
    def begin(self, write: bool, deadline: float, names: Iterable[bytes] = ()) -> set[bytes]:
        """Start a transaction. Connect first if need be, and create or migrate the tables.

        Lock the names until it ends, and return those that another transaction has.

        No wait for a lock or a server, here or up to the commit, lasts past `deadline`, which is
        on the clock of `time.monotonic`.
        """

    @abstractmethod
    def execute(self, statement: str, values: Sequence[object] = ()) -> Cursor:
        """`?` stands for a value, and `{now}` for the database's clock in milliseconds.

        `{folder}` is a thread's id up to its first slash, or empty if it has none. `{unlocked}`
        ends a SELECT, which then locks its rows and leaves out those that others have locked.
        The statement may be held back until a result is read, and fail only then.
        """

    @abstractmethod
    def flush(self) -> None:
        """Run the statements that have been held back."""

    @abstractmethod
    def gave_way(self, error: Exception) -> bool:
        """Whether it only says that another transaction was in the way."""

    @abstractmethod
    def set_format(self, number: int) -> None:
        """Record the format's number, as a part of the open transaction."""

    @abstractmethod
    def refuse(self, name: str, event: str, condition: str, message: str) -> None:
        """Create or replace a trigger, which fails `event` for each row that meets `condition`."""

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def rollback(self) -> None:
        """Never fails: if need be, it closes the connection."""

    @abstractmethod
    def close(self) -> None:
        """Drop the connection, and with it any open transaction. Never fails."""

    @abstractmethod
    def scrub(self) -> None:
        """Remove the copies that committed deletions left behind, as far as a client can."""

    @abstractmethod
    def tidy(self) -> None:
        """Free the room of erased mail, if that is worth it. No transaction is open."""

    @abstractmethod
    def explain(self, error: Exception) -> StoreError:
        """A new error for the user, which names the cause and the remedy.

        For a wait that reached the deadline, it is a `StoreTimeoutError`.
        """
