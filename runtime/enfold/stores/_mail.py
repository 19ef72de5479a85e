"""The contract between actors and the place where their mail is kept.

Mail lives beside the journal, and changes in the same commit as the entry that records it. Like a
store, mailboxes know nothing of messages: bodies, outcomes and events are bytes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from ..errors import StoreError
from ._base import Lease, Status

MailState = Literal["waiting", "running", "ended", "parked"]
OnBusy = Literal["queue", "reject", "interrupt", "steer"]
Refusal = Literal["busy", "full"]
Listing = Literal["due", "timers", "parked"]

KEYED = "k"  # starts each id that is made from a key, and so may have been posted before
HOST_ID_LENGTH = 12  # the token of a host's lease starts with the host's id
CLAIMED_AT_ONCE = 2  # the message whose turn is next, and one to tell that there are more


class MailRow(Struct):
    """One message to a thread. It is "running" from the commit that records it in the journal."""

    id: str
    thread_id: str
    agent: str
    body: bytes = b""  # erased when it has ended
    due: float = 0.0  # seconds since the epoch; of a timer only
    on_busy: OnBusy = "queue"
    passes_pause: bool = False  # whether it goes ahead while the thread is paused
    keeper: str = ""  # the host that runs it, for as long as that host lives
    digest: str = ""  # of the content, if it was sent with a key
    keep: float = 0.0  # seconds for which it is kept after its end
    state: MailState = "waiting"
    turn: str = ""  # the id of the message whose turn took it, which is mostly its own
    stop: str = ""  # why somebody wants its turn to stop
    notes: str = ""
    outcome: bytes = b""

    @property
    def is_open(self) -> bool:
        return self.state in ("waiting", "running")

    @property
    def is_urgent(self) -> bool:
        """Whether a running turn must hear of it."""
        return self.on_busy in ("steer", "interrupt") or bool(self.stop)


class EventBatch(NamedTuple):
    """Events of a turn, for readers in other processes. It may stand for all earlier batches."""

    thread_id: str
    token: str  # of the lease, without which nothing is written
    turn: str
    data: bytes
    replaces: bool


class MailChanges(Struct):
    """What the holder of a thread does to its mail, in one commit.

    Of each row in `save` these are written: state, turn, keeper, keep, notes and outcome. The first
    outcome of a message stands. To take one that has ended raises `MailWithdrawnError`.
    """

    save: list[MailRow] = []
    add: list[MailRow] = []
    drop: list[str] = []  # ids of waiting messages to erase, before any are added
    events: EventBatch | None = None


class MailWithdrawnError(StoreError):
    """A message was cancelled just before a turn would have recorded it."""


class Host(Struct):
    """An open `Actors`. It is taken for dead once its event loop has missed its heartbeats."""

    id: str
    agent: str
    signature: str
    leaving: bool = False


class Ready(NamedTuple):
    """A thread with mail to run. `version` changes when that mail does."""

    thread_id: str
    size: int
    version: tuple[int, ...]
    is_free: bool
    is_kept: bool  # whether all of that mail is kept for other hosts


class Notice(NamedTuple):
    """Urgent mail of a thread that the host holds."""

    id: str
    thread_id: str
    stop: str
    is_watched: bool


class Query(Struct):
    """What a host wants to know."""

    host: Host
    hosts: bool = False
    threads: int = 0  # how many ready threads to list, the longest waiting first
    held_too: bool = False  # whether to list those that others hold or keep as well
    notices: bool = False
    awaited: Sequence[str] = ()  # ids of messages
    followed: dict[str, int] = {}  # the number of the last batch read, by turn


class News(Struct):
    """The answer to a `Query`."""

    hosts: list[Host] | None = None  # the others of this agent, if they were asked for
    has_dead_hosts: bool = False
    ready: list[Ready] = []
    notices: list[Notice] = []
    still_open: dict[str, str] = {}  # of each such awaited message, its turn or ""
    batches: list[tuple[str, int, bytes]] = []  # turn, number and data, in order


class Mailboxes(ABC):
    """The mail of all threads of one store. Call it while that store is open."""

    durable: bool
    heartbeat: float
    """Seconds between the beats of a host."""

    @abstractmethod
    async def post(self, mail: MailRow, size: int) -> MailRow | Refusal:
        """Add a message and return it, or return the one that has its id already.

        A thread has room for `size` messages behind the one whose turn it is, and `size` timers.
        """

    @abstractmethod
    async def get(self, ids: Sequence[str]) -> list[MailRow]:
        """Those of the messages that are still kept."""

    @abstractmethod
    async def find(
        self, what: Listing, agent: str | None, thread_id: str | None, limit: int
    ) -> list[MailRow]:
        """Messages in the order in which they run. None matches every agent, or every thread."""

    @abstractmethod
    async def stop(
        self, ids: Sequence[str], why: str, outcome: bytes, *, force: bool = False
    ) -> list[MailRow]:
        """End those that wait or are parked with `outcome`, and ask the others' turns to stop.

        With `force`, end them all. Return the messages that this ended, with their bodies.
        """

    @abstractmethod
    async def revive(self, mail: MailRow) -> None:
        """Write the agent, body, keeper, state and notes of one that is parked or cannot run."""

    @abstractmethod
    async def claim(self, lease: Lease, agent: str) -> tuple[list[bytes], list[MailRow]] | None:
        """`Store.acquire`, which also gives the mail that is running, next in line, or urgent."""

    @abstractmethod
    async def append(
        self,
        lease: Lease,
        entry: bytes,
        status: Status,
        changes: MailChanges,
        *,
        base: bool,
        release: bool,
    ) -> None:
        """`Store.append`, with the changes in the same commit."""

    @abstractmethod
    async def update(self, lease: Lease, changes: MailChanges, *, release: bool) -> None:
        """Make the changes without an entry, unless the lease has been lost."""

    @abstractmethod
    async def beat(self, host: Host) -> None:
        """Keep the host alive, free the threads of dead hosts, and erase what has expired."""

    @abstractmethod
    async def leave(self, host: Host) -> None: ...

    @abstractmethod
    async def poll(self, query: Query) -> News: ...

    @abstractmethod
    async def watch(self, turns: Sequence[str], seconds: float) -> None:
        """Ask the hosts of those turns to write their events, for so long."""

    @abstractmethod
    async def write_events(self, batches: Sequence[EventBatch]) -> None: ...

    @abstractmethod
    def erase(self, thread_id: str, *, only_outcomes: bool) -> None:
        """The store has deleted or pruned the thread. A database did this in the same commit."""


def refusal_of(mail: MailRow, size: int, waiting: int, running: int) -> Refusal | None:
    """`waiting` counts the thread's timers if this is one, and else its other waiting mail."""
    if mail.due:
        return "full" if waiting >= size else None
    if mail.on_busy == "reject" and (waiting or running):
        return "busy"
    return "full" if waiting - (not running) >= size else None


def is_surely_welcome(mail: MailRow, size: int, at_most: int) -> bool:
    """Whether no count could refuse it, if the thread has `at_most` open messages."""
    return at_most < size and mail.on_busy != "reject"


def withdrawn(mail: MailRow) -> MailWithdrawnError:
    return MailWithdrawnError(f"Message {mail.id} to thread {mail.thread_id!r} has been cancelled.")
