"""Telling `on_error`, or the log, of a message that nobody waits for and that did not finish."""

from __future__ import annotations

import inspect
import logging
import math
from collections.abc import Callable
from contextvars import Context

import anyio
import anyio.abc
from msgspec import Struct

from .._api.run import CALLER
from .._journal.mail import Body, body_of, notes_of
from .._support.notifier import Notifier
from ..errors import StoreFormatError
from ..messages import Message
from ..stores._mail import MailRow
from ._envelopes import HANDLING, Work
from ._errors import MessageStuckError, TurnCancelledError

log = logging.getLogger("enfold.actors")

REPORT_GRACE = 5.0  # seconds for `on_error` to hear of what shutdown cancelled
_STUCK_REMEMBERED = 100_000


class Failure(Struct, frozen=True):
    """A message that did not finish, and that nobody waits for. `id` is that of its receipt."""

    thread_id: str
    error: Exception
    messages: list[Message]
    restarts: int = 0
    id: str = ""


class Reports:
    def __init__(
        self,
        on_error: Callable[[Failure], object] | None,
        tasks: anyio.abc.TaskGroup,
        context: Context,
        host_id: str,
        changed: Notifier,
    ) -> None:
        self.pending = 0
        self._on_error, self._tasks, self._context = on_error, tasks, context
        self._host_id, self._changed = host_id, changed
        self._scopes: set[anyio.CancelScope] = set()
        self._deadline = math.inf
        self._stuck: set[str] = set()  # the ids that have been reported as such

    def report_stuck(self, row: MailRow, error: MessageStuckError) -> None:
        if row.id not in self._stuck:
            if len(self._stuck) >= _STUCK_REMEMBERED:
                self._stuck.clear()
            self._stuck.add(row.id)
            self.report(row, error, only_if_told=False)

    def report(self, row: MailRow, error: Exception, *, only_if_told: bool) -> None:
        try:
            body = body_of(row)
        except StoreFormatError:
            body = Body()
        if only_if_told and body.asked:
            return
        failure = Failure(row.thread_id, error, body.messages, notes_of(row).restarts, row.id)
        self.pending += 1
        # A task copies the context of its starter, which would be some sender or turn.
        self._context.copy().run(self._tasks.start_soon, self._tell, failure, body.caller)

    def hurry(self) -> None:
        self._deadline = anyio.current_time() + REPORT_GRACE
        for scope in self._scopes:
            scope.deadline = self._deadline

    async def _tell(self, failure: Failure, caller: str | None) -> None:
        HANDLING.set(Work(self._host_id, failure.thread_id))
        CALLER.set(caller)  # `on_error` may send the message again
        error, is_handled = failure.error, False
        # Shields the callback, which may be saving the message, from the end of the block.
        self._scopes.add(scope := anyio.CancelScope(deadline=self._deadline, shield=True))
        try:
            with scope:
                if self._on_error is not None:
                    if inspect.isawaitable(call := self._on_error(failure)):
                        await call
                    is_handled = True
        except Exception:
            log.exception("on_error failed for thread %r.", failure.thread_id)
        finally:
            self._scopes.remove(scope)
            if not is_handled and isinstance(error, TurnCancelledError | MessageStuckError):
                log.warning("%s", error)
            elif not is_handled:
                log.error("A message to thread %r failed.", failure.thread_id, exc_info=error)
            self.pending -= 1
            self._changed.notify()
