"""What a resume settles: the answers that are new, and the questions whose time is up."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import structs

from .._journal.format import Answer, Saved
from .._values.schema import SchemaCheck, plain
from ..errors import ResumeError
from ..events import Interrupt
from .questions import as_given, stored_answer
from .view import RunView


async def new_answers(run: RunView, saved: Saved) -> list[Answer]:
    """The records to store. A repeated answer makes none, and a changed or late one is refused."""
    spec, now = run.turn.spec, time.time()
    given = {} if spec.answers is None else _by_id(spec.answers)
    waiting = saved.interrupts()
    expired = _expired(run, waiting, now)
    for id, answer in given.items():
        if id in expired or (id in saved.settled and saved.settled[id].expired):
            advice = " To go on without it, resume with no answer." if id in expired else ""
            raise ResumeError(
                f"The question {id!r} has expired, so the answer is too late.{advice}"
            )
        if id in saved.settled and not _is_same(answer, as_given(saved.settled[id].value, run)):
            raise ResumeError(f"The question {id!r} has been answered, and that answer stands.")
    checked = checked_answers({k: v for k, v in given.items() if k not in saved.settled}, waiting)
    records = []
    for asked in waiting:
        question = structs.replace(asked, schema=None, error=None)
        if asked.id in checked:
            value = await stored_answer(checked[asked.id], run)
            records.append(Answer(question, saved.at.turn, now, value, spec.by))
        elif asked.id in expired:
            records.append(Answer(question, saved.at.turn, now, expired=True))
    return records


def _expired(run: RunView, waiting: Sequence[Interrupt], now: float) -> set[str]:
    if (decided := run.turn.spec.expired) is not None:
        return {one.id for one in waiting if one.id in decided}
    deadlines = {one.id: one.expires_at for one in waiting if one.expires_at is not None}
    if run.turn.spec.timer and deadlines:  # The store's clock may be ahead of this machine's.
        now = max(now, min(deadlines.values()))
    return {id for id, deadline in deadlines.items() if deadline <= now}


def _is_same(answer: Any, earlier: Any) -> bool:
    try:
        one, other = (msgspec.json.encode(plain(x), order="sorted") for x in (answer, earlier))
    except (TypeError, ValueError):
        return False
    return one == other


def _by_id(answers: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(answers, Mapping):
        raise ResumeError("Answers go by id: pass {interrupt.id: answer}.")
    return answers


def checked_answers(answers: Mapping[str, Any], waiting: Sequence[Interrupt]) -> dict[str, Any]:
    """The answers as JSON data, if every one of them fits a waiting question."""
    schemas = {interrupt.id: interrupt.schema for interrupt in waiting}
    checked = {}
    for id, answer in _by_id(answers).items():
        if id not in schemas:
            raise ResumeError(
                f"The thread is not waiting on {id!r}: it was given up, or never asked. "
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
