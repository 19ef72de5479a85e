"""What the SQL stores need of a database."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

from ..errors import StoreError


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...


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

    @property
    def has_mail(self) -> bool:
        return self.format >= 2

    @abstractmethod
    def begin(self, write: bool, deadline: float) -> None:
        """Start a transaction. Connect first if need be, and create or migrate the tables.

        No wait for a lock or a server, here or up to the commit, lasts past `deadline`, which is
        on the clock of `time.monotonic`.
        """

    @abstractmethod
    def execute(self, statement: str, values: Sequence[object] = ()) -> Cursor:
        """`?` stands for a value, and `{now}` for the database's clock in milliseconds.

        `{folder}` is a thread's id up to its first slash, or empty if it has none. `{unlocked}`
        ends a SELECT, which then locks its rows and leaves out those that others have locked.
        """

    @abstractmethod
    def lock(self, name: bytes) -> None:
        """Keep other writers that lock this name waiting, until the transaction ends."""

    @abstractmethod
    def set_format(self, number: int) -> None:
        """Record the format's number, as a part of the open transaction."""

    @abstractmethod
    def refuse(self, name: str, event: str, condition: str, message: str) -> None:
        """Create or replace a trigger, which fails `event` for each row that meets `condition`."""

    @abstractmethod
    def commit(self) -> None: ...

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
