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


class Database(ABC):
    """One blocking connection, made on first use, that belongs to one worker thread."""

    name: str
    """For messages. Never holds a password."""

    erase = "DELETE FROM enfold_entries"
    """The statement that erases entries, up to its WHERE."""

    @abstractmethod
    def begin(self, write: bool, deadline: float) -> None:
        """Start a transaction. Connect first if need be, and create or migrate the tables.

        No wait for a lock or a server, here or up to the commit, lasts past `deadline`, which is
        on the clock of `time.monotonic`.
        """

    @abstractmethod
    def execute(self, statement: str, values: Sequence[object] = ()) -> Cursor:
        """`?` stands for a value, and `{now}` for the database's clock in milliseconds."""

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
    def explain(self, error: Exception) -> StoreError:
        """A new error for the user, which names the cause and the remedy.

        For a wait that reached the deadline, it is a `StoreTimeoutError`.
        """
