"""The `Run` that a tool call and its hooks get."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from .._journal.format import UNTOUCHED, CallRecord
from .._values.input import to_messages
from .._values.schema import convert, plain
from .._values.state import NOTHING, State
from ..errors import StateError
from ..events import Interrupt
from ..messages import Message, ToolCall, ToolMessage
from .cursor import read_jump
from .questions import Questions, as_given
from .turn import Turn
from .view import RunView

Changes = dict[str, Any]


class ToolRun(RunView):
    """The run as one call sees it. Its updates wait here until the round ends."""

    _notes: dict[Any, str] | None = None
    _kept_seen: Mapping[str, Any] = NOTHING
    _body_questions: Questions | None = None
    _children: Counter[str] | None = None

    def __init__(self, turn: Turn, position: int, call: ToolCall, state: State | None) -> None:
        self.turn, self.call = turn, call
        self.position, self._state = position, state
        # The records are those of this round, which a hook's background task may outlive.
        self._records = turn.calls.records
        self.earlier = self._records.get(position, UNTOUCHED)  # from before a resume
        self._updates: tuple[Changes, ...] = ()

        # These follow the call's attempts, and `_loop/tool_call.py` sets them.
        self.attempts = 0
        self.is_invalid = False  # whether the model must correct the call
        self.has_completed = False  # whether any attempt has run to its end
        self.pending: tuple[ToolCall, ToolMessage] | None = None  # a result still among the hooks
        self.is_undelivered = False  # whether a cancellation kept that result from the hooks

    @property
    def state(self) -> State:
        conversation = self.turn.conversation
        kept, seen = conversation.kept, self._kept_seen
        self._kept_seen = kept
        if self._state is None:
            return conversation.state
        if kept is not seen:  # kept values take effect at once, whoever set them
            new = {key: value for key, value in kept.items() if seen.get(key, self) is not value}
            self._state = State(self._state, **new)
        return self._state

    @property
    def tool_call(self) -> ToolCall:
        return self.call

    @property
    def idempotency_key(self) -> str:
        return f"{self.id}:{self.step}:{self.position}"

    @property
    def result_notes(self) -> dict[Any, str]:
        if self._notes is None:
            self._notes = {}
        return self._notes

    # Updates

    def update(self, changes: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        changes, turn = {**(changes or {}), **more}, self.turn
        if "messages" in changes:
            raise StateError(
                'A tool call cannot replace the history. Use "append", or do it in before_model.'
            )
        read_jump(changes)
        values = turn.conversation.reduced(self.state, changes)
        turn.conversation.dumped(values)  # so that one which cannot be stored fails here
        if "append" in changes:
            changes["append"] = to_messages(changes["append"])
        if turn.journal is not None:  # the change itself goes into the call's record
            dump = turn.plan.state_schema.dump
            changes = {
                key: msgspec.json.decode(dump(key, value, change=True))
                if key in values
                else plain(value)
                for key, value in changes.items()
            }
        self._state = State(self.state, **values)
        self._updates += (changes,)

    def begin_attempt(self) -> tuple[tuple[Changes, ...], State | None]:
        """Give what this returns to `undo_attempt`, if the function fails."""
        self._body_questions = self._children = None
        return self._updates, self._state

    def undo_attempt(self, before: tuple[tuple[Changes, ...], State | None]) -> None:
        (self._updates, self._state), self._kept_seen = before, NOTHING

    # Pauses

    def questions(self) -> Questions:
        place = f"{self.step}:tools:{self.position}"
        if self.in_tool_body:
            self._body_questions = self._body_questions or Questions(f"{place}:body", shared=False)
            return self._body_questions
        self._questions = self._questions or Questions(place, shared=True)
        return self._questions

    @property
    def answered(self) -> Sequence[Interrupt]:
        if not self.earlier.asked_by_hook or (journal := self.turn.journal) is None:
            return ()
        read = self._questions.read if self._questions else ()
        answers = journal.saved.answers
        return [one for one in self.earlier.waiting if one.id in answers and one.id not in read]

    def _tool_answers(self) -> list[tuple[Interrupt, Any]]:
        if self.earlier.asked_by_hook or (journal := self.turn.journal) is None:
            return []
        answers = journal.saved.answers
        answered = (one for one in self.earlier.waiting if one.id in answers)
        return [(one, as_given(answers[one.id], self)) for one in answered]

    @property
    def hooks_have_read_an_answer(self) -> bool:
        read = self._questions.read if self._questions else ()
        return any(one.id in read for one in self.earlier.waiting)

    def has_asked(self, id: str) -> bool:
        journal = self.turn.journal
        answered = journal is not None and id in journal.saved.answers
        return answered or any(one.id == id for one in self.earlier.waiting)

    # Subagents

    def child_key(self, key: str) -> str:
        """Tells apart the children to which one attempt gives the same task."""
        self._children = self._children or Counter()
        self._children[key] += 1
        return key if self._children[key] == 1 else f"{key}/{self._children[key]}"

    @property
    def is_open(self) -> bool:
        """Whether the run waits for this call. A task that it started may outlive it."""
        is_current = self.turn.calls.records is self._records and not self.turn.ended
        return is_current and self.record.result is None

    @property
    def runs_by_itself(self) -> bool:
        """Whether the run could stop now, and lose no call: only this one is under way."""
        started = [one for one in self._records.values() if one.started]
        return self.record.repeatable and len(started) == 1

    def stand_in(self) -> ToolRun:
        """A view of the same call that cannot pause, and whose updates come to nothing."""
        other = ToolRun(self.turn, self.position, self.call, self._state)
        other.may_pause = False
        return other

    # The call's record

    @property
    def record(self) -> CallRecord:
        return self._records.get(self.position, UNTOUCHED)

    def set_record(self, record: CallRecord) -> None:
        self._records[self.position] = record
        if self.turn.journal is not None:
            self.turn.journal.note(self.position, record)

    def record_result(self, result: ToolMessage) -> ToolMessage:
        call = self.call
        if self._notes and self.agent is not None:  # A wrapped function has no model to tell.
            notes, content = "\n".join(self._notes.values()), result.content
            content = f"{notes}\n{content}" if isinstance(content, str) else [notes, *content]
            result = result.replace(content=content)
        if result.tool_call_id != call.id or not result.name:
            result = result.replace(tool_call_id=call.id, name=result.name or call.name)
        if self.turn.journal is not None:
            result = self.turn.conversation.as_recorded(result)
        self.set_record(CallRecord(False, False, result, self._updates, self.is_invalid))
        return result

    def record_pause(self, waiting: tuple[Interrupt, ...]) -> None:
        by_hook = self._body_questions is None
        self.set_record(CallRecord(waiting=waiting, asked_by_hook=by_hook))


def recorded_changes(turn: Turn, changes: Changes) -> Changes:
    """A call's changes as it made them. On a thread, its record has them as JSON."""
    if turn.journal is None:
        return changes
    load = turn.plan.state_schema.load
    return {
        key: convert(data, list[Message]) if key == "append" else load(key, data, change=True)
        for key, data in changes.items()
    }
