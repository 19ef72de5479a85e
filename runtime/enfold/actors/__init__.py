"""Threads as actors: each has a mailbox in the store, and any replica can run its turns."""

from .._journal.mail import Mail
from ._actors import Actors, Receipt
from ._errors import (
    ActorsClosedError,
    KeyReusedError,
    MailboxFullError,
    MessageNotFoundError,
    MessageParkedError,
    MessageStuckError,
    TurnCancelledError,
    TurnFailedError,
)
from ._reports import Failure
from ._turn_events import TurnEvents

__all__ = [
    "Actors",
    "ActorsClosedError",
    "Failure",
    "KeyReusedError",
    "Mail",
    "MailboxFullError",
    "MessageNotFoundError",
    "MessageParkedError",
    "MessageStuckError",
    "Receipt",
    "TurnCancelledError",
    "TurnEvents",
    "TurnFailedError",
]
