"""How a message to an actor can fail, besides the ways in which its run can."""

from ..errors import EnfoldError, ThreadBusyError, ThreadError


class MailboxFullError(ThreadBusyError):
    """There is no room for the message, and its sender does not wait for any."""


class KeyReusedError(ThreadError):
    """The thread has had another message with the same key."""


class MessageNotFoundError(ThreadError):
    """No such message is kept: the id is wrong, its outcome has expired, or it was erased."""


class MessageStuckError(ThreadError):
    """The message waits, because this process lacks the context or the middleware that it needs."""


class MessageParkedError(ThreadError):
    """The message was set aside, because each process that ran its turn died."""


class TurnCancelledError(ThreadError):
    """The message's turn was stopped by `cancel`, by a newer message or by shutdown."""


class TurnFailedError(ThreadError):
    """Stands for a stored error that is neither enfold's nor one of Python's own."""


class ActorsClosedError(EnfoldError, RuntimeError):
    """The call was made outside `async with Actors(...)`, or that block has ended meanwhile."""


def cancelled(thread_id: str, why: str) -> TurnCancelledError:
    return TurnCancelledError(
        f"A turn on thread {thread_id!r} did not finish: {why}. If its message is in the history, "
        "`resume` goes on from there; if not, send it again."
    )


def closed(id: str) -> ActorsClosedError:
    return ActorsClosedError(f"The actors have shut down. Message {id} stays in the store.")


def not_found(id: str) -> MessageNotFoundError:
    return MessageNotFoundError(
        f"The store has nothing of message {id!r}. Check the id. An outcome is kept for a day, and "
        "is erased when its thread is pruned or deleted."
    )
