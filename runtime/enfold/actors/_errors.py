"""How a message to an actor can fail, besides the ways in which its run can."""

from ..errors import EnfoldError, ThreadBusyError, ThreadError


class MailboxFullError(ThreadBusyError):
    """There is no room for the message, and its sender does not wait for any."""


class TurnCancelledError(ThreadError):
    """The message's turn was stopped by `cancel`, by a newer message or by shutdown."""


class ActorsClosedError(EnfoldError, RuntimeError):
    """The message was sent outside `async with Actors(...)`, or while that block was ending."""
