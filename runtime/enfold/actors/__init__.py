"""Threads as actors: a bounded mailbox for each, under one supervisor."""

from ._actors import Actors
from ._errors import ActorsClosedError, MailboxFullError, TurnCancelledError
from ._supervisor import Failure

__all__ = [
    "Actors",
    "ActorsClosedError",
    "Failure",
    "MailboxFullError",
    "TurnCancelledError",
]
