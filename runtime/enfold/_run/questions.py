"""Pausing a run with a question, and matching answers to questions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._api.middleware import Redactor
from .._support.pause import Pause
from .._values.schema import SchemaCheck, plain
from .._values.typed_json import TypedJSON, json_schema
from ..errors import MiddlewareError, ResumeError, StateError, ThreadError
from ..events import Interrupt

if TYPE_CHECKING:
    from .view import RunView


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
    ) -> Any:
        answers = _answers(run)
        try:
            payload = plain(payload)
        except (TypeError, ValueError) as error:
            raise StateError(f"A pause's payload must be storable as JSON: {error}.") from None
        source = source if self._shared else ""
        count = self._unkeyed[source] = self._unkeyed.get(source, 0) + (key is None)
        id = self._id(run, f"{source}#{count}") if key is None else self._keyed_id(run, key)
        if not run.may_pause and id not in answers:
            # A retry has entered the hook again. It gets the answer that it got the first time.
            id = next((earlier for asked, earlier in self._settled if asked == payload), id)
        typed = answer_type is not None and not isinstance(answer_type, dict)
        problem = None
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
        raise _pause(run, [Interrupt(id, payload, schema, problem)])

    def forward(self, run: RunView, interrupts: Sequence[Interrupt]) -> dict[str, Any]:
        answers = _answers(run)
        ids = {asked.id: self._id(run, f">{asked.id}") for asked in interrupts}
        # An answer that was passed on and is asked for again has been turned down.
        unread = answers.keys() - self.read
        given = {theirs: ours for theirs, ours in ids.items() if ours in unread}
        if interrupts and not given:
            raise _pause(
                run, [Interrupt(ids[i.id], i.payload, i.schema, i.error) for i in interrupts]
            )
        self.read.update(given.values())
        return {theirs: as_given(answers[ours], run) for theirs, ours in given.items()}

    def _keyed_id(self, run: RunView, key: str) -> str:
        id = self._id(run, f":{key}")
        if (stored := stored_key(key, run)) == key or run.has_asked(id):
            return id  # a question from before the guards made keys keeps its id
        return self._id(run, f":{stored}")

    def _id(self, run: RunView, question: str) -> str:
        from hashlib import sha256

        return sha256(f"{run.id}/{self.place}/{question}".encode()).hexdigest()[:16]


def _answers(run: RunView) -> Mapping[str, Any]:
    journal = run.turn.journal
    if journal is None:
        raise ThreadError(
            "This run must pause, but it has no thread to wait in. Pass thread_id= to the run."
        )
    return journal.saved.answers


def redactors(run: RunView) -> list[Redactor]:
    """Those of the middleware around tools, outermost first."""
    owners = (hook.owner for hook in run.hooks["wrap_tool_call"])
    return [one.redactor for one in owners if one.redactor is not None]


async def stored_question(asked: Interrupt, run: RunView) -> Interrupt:
    payload, error = asked.payload, asked.error
    for redactor in redactors(run):
        payload, error = [await redactor.store_question(part, run) for part in (payload, error)]
    return Interrupt(asked.id, payload, asked.schema, error)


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


def checked_answers(answers: Mapping[str, Any], waiting: Sequence[Interrupt]) -> dict[str, Any]:
    """The answers as JSON data, if every one of them fits a waiting question."""
    if not isinstance(answers, Mapping):
        raise ResumeError("Answers go by id: pass {interrupt.id: answer}.")
    schemas = {interrupt.id: interrupt.schema for interrupt in waiting}
    checked = {}
    for id, answer in answers.items():
        if id not in schemas:
            raise ResumeError(
                f"The thread is not waiting on {id!r}: it has been answered, or was never asked. "
                f"It is waiting on {', '.join(map(repr, schemas)) or 'nothing'}."
            )
        try:
            checked[id] = plain(answer)
            _check_answer(checked[id], schemas[id])
        except (TypeError, ValueError) as error:
            raise ResumeError(
                f"The answer to {id!r} does not fit: {error}. Answer it again."
            ) from None
    return checked


def _check_answer(answer: Any, schema: dict[str, Any] | None) -> None:
    if not schema:
        return
    try:
        check = SchemaCheck(schema, "the question")
    except ValueError:
        # A stored question must stay answerable. A pydantic pattern, for one, may be no Python
        # regex, and its type checks the answer later.
        return
    check(answer, "answer")
