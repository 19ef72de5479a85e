"""Pausing a run with a question, and matching answers to questions."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from msgspec import structs

from .._api.middleware import Redactor
from .._journal.format import Saved
from .._support.pause import Pause
from .._values.schema import SchemaCheck, plain
from .._values.typed_json import TypedJSON, json_schema
from ..errors import MiddlewareError, StateError, ThreadError
from ..events import Interrupt

if TYPE_CHECKING:
    from .view import RunView

LONGEST_WAIT = 100 * 365 * 86400


class Questions:
    """The questions of one pass through a hook or a tool. `place` is the same on re-entry.

    The wrap hooks around one call share one of these. So that none can get another's answer, their
    questions are counted for each `source`, the name of the function that asks.
    """

    def __init__(self, place: str, *, shared: bool) -> None:
        self.place = place
        self._shared = shared
        self.read: set[str] = set()  # the ids whose answers have been returned
        self._unkeyed: dict[str, int] = {}
        self._settled: list[tuple[Any, str]] = []

    def ask(
        self,
        run: RunView,
        payload: Any,
        key: str | None,
        source: str,
        answer_type: Any,
        validate: Callable[[Any], object] | None,
        expires_in: float | timedelta | None,
        default: Any,
    ) -> Any:
        saved, seconds = _saved(run), _seconds(expires_in)
        answers = saved.answers
        try:
            payload = plain(payload)
        except (TypeError, ValueError) as error:
            raise StateError(f"A pause's payload must be storable as JSON: {error}.") from None
        source = source if self._shared else ""
        count = self._unkeyed[source] = self._unkeyed.get(source, 0) + (key is None)
        id = self._id(run, f"{source}#{count}") if key is None else self._keyed_id(run, key)
        if not run.may_pause and id not in answers:
            # A retry has entered the hook again. It gets the answer that it got the first time.
            id = next((first for asked, first in self._settled if asked == payload), id)
        typed = answer_type is not None and not isinstance(answer_type, dict)
        problem, earlier = None, saved.settled.get(id)
        if id in answers and earlier is not None and earlier.expired:
            self.read.add(id)
            self._settled.append((payload, id))
            return default
        if id in answers:
            answer = as_given(answers[id], run)
            try:
                answer = TypedJSON(answer_type).read(answer) if typed else answer
                if validate is not None:
                    validate(answer)
            except ValueError as error:
                problem = str(error)
            else:
                self.read.add(id)
                self._settled.append((payload, id))
                return answer
        if isinstance(answer_type, dict):  # a malformed one is refused before anybody is asked
            SchemaCheck(answer_type, "answer_type")
        schema = json_schema(answer_type) if typed else answer_type
        now = time.time()
        times: tuple[float | None, float | None] = now, None if seconds is None else now + seconds
        if earlier is not None:  # An answer that is turned down buys no time.
            times = earlier.question.created_at, earlier.question.expires_at
        raise _pause(run, [Interrupt(id, payload, schema, problem, *times)])

    def forward(
        self, run: RunView, interrupts: Sequence[Interrupt]
    ) -> tuple[dict[str, Any], list[str]]:
        """The answers to another run's questions, and the ids of those that have expired."""
        saved = _saved(run)
        answers = saved.answers
        ids = {asked.id: self._id(run, f">{asked.id}") for asked in interrupts}
        # An answer that was passed on and is asked for again has been turned down.
        unread = answers.keys() - self.read
        given = {theirs: ours for theirs, ours in ids.items() if ours in unread}
        if interrupts and not given:
            raise _pause(run, [structs.replace(one, id=ids[one.id]) for one in interrupts])
        self.read.update(given.values())
        records = {theirs: saved.settled.get(ours) for theirs, ours in given.items()}
        expired = [theirs for theirs, record in records.items() if record and record.expired]
        answered = {theirs: ours for theirs, ours in given.items() if theirs not in expired}
        return {theirs: as_given(answers[ours], run) for theirs, ours in answered.items()}, expired

    def _keyed_id(self, run: RunView, key: str) -> str:
        id = self._id(run, f":{key}")
        if (stored := stored_key(key, run)) == key or run.has_asked(id):
            return id  # a question from before the guards made keys keeps its id
        return self._id(run, f":{stored}")

    def _id(self, run: RunView, question: str) -> str:
        from hashlib import sha256

        return sha256(f"{run.id}/{self.place}/{question}".encode()).hexdigest()[:16]


def _saved(run: RunView) -> Saved:
    journal = run.turn.journal
    if journal is None:
        raise ThreadError(
            "This run must pause, but it has no thread to wait in. Pass thread_id= to the run."
        )
    return journal.saved


def _seconds(expires_in: float | timedelta | None) -> float | None:
    seconds = expires_in.total_seconds() if isinstance(expires_in, timedelta) else expires_in
    if seconds is not None and not 0 < seconds < LONGEST_WAIT:
        raise ValueError(f"expires_in is {expires_in!r}. Give seconds above 0, up to 100 years.")
    return seconds


def redactors(run: RunView) -> list[Redactor]:
    """Those of the middleware around tools, outermost first.

    Those of all specialists count, since what is stored under one may be read under another.
    """
    hooks = (hook for plan in run.turn.plan.everyone for hook in plan.hooks["wrap_tool_call"])
    found = {id(hook.owner): hook.owner.redactor for hook in hooks}
    return [redactor for redactor in found.values() if redactor is not None]


async def stored_question(asked: Interrupt, run: RunView) -> Interrupt:
    payload, error = asked.payload, asked.error
    for redactor in redactors(run):
        payload, error = [await redactor.store_question(part, run) for part in (payload, error)]
    return structs.replace(asked, payload=payload, error=error)


async def stored_answer(answer: Any, run: RunView) -> Any:
    for redactor in redactors(run):
        answer = await redactor.store_answer(answer, run)
    return answer


def stored_key(key: str, run: RunView) -> str:
    """A plain hash of a short value, such as a phone number, is undone by trying them all."""
    for redactor in redactors(run):
        key = redactor.store_key(key, run)
    return key


def as_given(stored: Any, run: RunView) -> Any:
    for redactor in reversed(redactors(run)):
        stored = redactor.read_answer(stored, run)
    return stored


def _pause(run: RunView, interrupts: Sequence[Interrupt]) -> BaseException:
    if not run.may_pause:
        return MiddlewareError(
            "run.interrupt cannot pause here: resuming would repeat work that is done. In a wrap "
            "hook, pause before the first `yield`; to review a reply, pause in after_model."
        )
    return Pause(interrupts)
