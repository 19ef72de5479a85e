"""What a client is told when its request fails. Only a rejection chooses its own words."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from .. import actors, errors
from .._values.history import DuplicateIdError

logger = logging.getLogger("enfold.serve")


class Problem(Struct):
    """A failure. As in FastAPI, `detail` is a list when the status is 422."""

    detail: Any
    message: str | None = None


class Refusal(Exception):
    """A failure whose message was written for the client."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.headers = status, message, headers

    @property
    def retry_after(self) -> int | None:
        """The header's seconds, for a stream, whose headers have gone out before it fails."""
        seconds = Headers(self.headers).get("retry-after", "")
        return int(seconds) if seconds.isdecimal() else None

    def body(self) -> Problem:
        if self.status != 422:
            return Problem(self.message, self.message)
        return Problem(
            [{"type": "value_error", "loc": ["body"], "msg": self.message}], self.message
        )

    def event(self) -> dict[str, Any]:
        wait = {} if self.retry_after is None else {"retry_after": self.retry_after}
        return {"status_code": self.status, "message": self.message, **wait}


def too_busy(what: str) -> Refusal:
    return Refusal(429, f"{what} Try again shortly.", {"retry-after": "1"})


def no_thread() -> Refusal:
    return Refusal(404, "There is no such thread.")


def no_turn() -> Refusal:
    return Refusal(404, "The thread has no such turn, or its outcome is no longer kept.")


_NOT_RESUMED = (
    "The thread was not resumed. Its question has expired or has another answer, or the run had a "
    "control or a context that this request lacks. The server's log says which."
)

# The first match counts, so a class comes before its base.
_MEANINGS: list[tuple[type[Exception], int, str]] = [
    (actors.TurnCancelledError, 409, "The run was cancelled."),
    (actors.ActorsClosedError, 503, "The server is shutting down."),
    (actors.KeyReusedError, 422, "The thread has had another request with that Idempotency-Key."),
    (actors.MessageStuckError, 503, "The message waits for a server that can run it."),
    (actors.MessageParkedError, 500, "The message was set aside, as its turn kept crashing."),
    (errors.ThreadPausedError, 409, "The thread is waiting for an answer. Resume it first."),
    (DuplicateIdError, 409, "The thread has a message with that id already. Nothing was added."),
    (errors.ThreadEvictedError, 410, "The thread is no longer kept. Start a new one."),
    (errors.ThreadFullError, 413, "The thread has grown too large. Start a new one."),
    (errors.ThreadBusyError, 409, "Another run holds the thread. Try again when it has ended."),
    (errors.StaleWriterError, 409, "Another run took the thread over. Read it before you go on."),
    (errors.ResumeError, 409, _NOT_RESUMED),
    (errors.ContextOverflowError, 413, "The conversation is too long for the model. Shorten it."),
    (errors.RefusalError, 422, "The model declined to answer."),
    (errors.RateLimitError, 503, "The model is overloaded. Try again shortly."),
    (errors.ModelError, 502, "The model call failed."),
    (errors.OutputError, 502, "The model's answer was cut off, or does not fit its schema."),
    (errors.StoreError, 503, "Threads cannot be read or written at the moment."),
]


def as_refusal(error: Exception) -> Refusal:
    """The client's version of an error. One that is the server's fault is logged in full."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ExceptionGroup) and error.split(errors.RejectedError)[1] is None:
        return as_refusal(error.exceptions[0])  # parallel tool calls were all turned down
    if isinstance(error, errors.RejectedError):  # before `ModelError`, which it may be as well
        reason = error.reason or "The request was turned down."
        return Refusal(error.status, reason, _retry_header(error.retry_after))
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, str(error.detail), error.headers)
    if isinstance(error, errors.ThreadNotFoundError):
        return no_thread()
    if isinstance(error, actors.MessageNotFoundError):
        return no_turn()
    if isinstance(error, actors.MailboxFullError):
        return too_busy("Too many messages are waiting.")
    if type(error) is errors.ThreadError:
        return Refusal(409, "The run had to pause, and has no thread to wait in. Give a thread id.")
    meanings = (meaning[1:] for meaning in _MEANINGS if isinstance(error, meaning[0]))
    status, message = next(meanings, (500, "Internal Server Error"))
    if status >= 500:
        logger.error("A request failed with status %d.", status, exc_info=error)
    elif isinstance(error, errors.ResumeError):
        logger.warning("A resume was refused. %s", error)
    wait = error.retry_after if isinstance(error, errors.RateLimitError) else None
    return Refusal(status, message, _retry_header(wait))


def _retry_header(seconds: float | None) -> dict[str, str] | None:
    if seconds is None or not math.isfinite(seconds):
        return None
    return {"retry-after": str(max(0, math.ceil(seconds)))}
