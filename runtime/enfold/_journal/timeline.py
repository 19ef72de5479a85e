"""A thread's past: every message that it has had, and what it was at any point."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence

from msgspec import structs

from .._values.history import OUTCOME_UNKNOWN, error_result, open_calls, repaired, stamped
from ..errors import ThreadError
from ..messages import Message, ToolCall, ToolMessage
from .format import FORMAT, UNTOUCHED, CallRecord, Entry, Position, Saved, Step, decode


class Timeline:
    """Made from a thread's entries, the oldest first. Each fork is the base of a new thread."""

    def __init__(self, entries: Iterable[bytes], thread_id: str) -> None:
        self._thread_id = thread_id
        self._entries = [(decode(data, thread_id), len(data)) for data in entries]
        self._originals: list[Message] = []
        self._renamed: dict[str | None, str | None] = {}
        self._steps = [Step()]  # how the state changed
        self._step_of: dict[str | None, int] = {}  # the last step before each message
        self._entry_of: dict[str | None, int] = {}  # the entry that added each message
        self._ends: dict[int, tuple[int, int]] = {0: (0, 0)}  # a turn's entries, and its last step
        self._starts: list[tuple[int, int]] = []  # the same, for all before each entry's run
        self._finished: int | None = None  # the last turn that ran to its end
        self._replay()

    def originals(self) -> list[Message]:
        return self._named(self._originals)

    def fork_after(self, turn: int | None) -> Entry:
        """The thread after a turn, by default the last finished one."""
        turn = self._finished if turn is None else turn
        if turn is None or turn not in self._ends:
            first, last = min(self._ends.keys() - {0}, default=0), max(self._ends)
            kept = f"0 to {last}" if first <= 1 else f"0, and {first} to {last}"
            problem = "no finished turn" if turn is None else f"no turn {turn}"
            raise ThreadError(
                f"Thread {self._thread_id!r} has {problem} to fork. Those kept are: {kept}."
            )
        count, step = self._ends[turn]
        return self._base(_settled(self._after(count)), step)

    def fork_before(self, message_id: str) -> Entry:
        """The thread as it was just before a message was added."""
        if (number := self._entry_of.get(message_id)) is None:
            return self._fork_open_round(message_id)
        before, after = self._after(number), self._after(number + 1)
        index = [message.id for message in after.messages].index(message_id)
        message, earlier = after.messages[index], after.messages[:index]
        step = self._step_of.get(message_id)
        if number == 0 and _is_snapshot(self._entries[0][0]):
            return self._fork_snapshot(after, index, step)
        assert step is not None

        new = [one for one in earlier if self._entry_of[one.id] == number]
        starts_turn = _starts_turn(before.at, after.at)
        # A wrap_agent hook that starts over takes the first attempt out as it adds the input.
        rewritten = self._entries[number][0].history is not None
        starts_over = rewritten and not starts_turn and message.role == "user"
        if starts_over or any(_came_before(one, message) for one in new):
            after.messages = _closed(earlier)
            if starts_turn and message.role != "assistant":
                after.at = Position(turn=after.at.turn - 1)
            else:
                after.at = _before_model(after.at if starts_turn else before.at)
            after.calls, after.answers, after.usage = {}, {}, before.usage
            return self._base(after, step)
        if starts_turn and message.role != "tool":  # Such a result closes the turn before.
            count, step = self._starts[number]
            return self._base(_settled(self._after(count)), step)
        if isinstance(message, ToolMessage):
            kept = {one.tool_call_id for one in new if isinstance(one, ToolMessage)}
            for position, call in open_calls(before.messages).items():
                if call.id not in kept:
                    before.calls[position] = _unknown(call)
        return self._base(_settled(before), step)

    def _fork_open_round(self, message_id: str) -> Entry:
        """Fork before a result that readers see, though its turn stopped before adding it."""
        saved = self._after(len(self._entries))
        calls = [*open_calls(saved.messages).items()]
        outcomes = [saved.calls.get(n, UNTOUCHED).outcome(call) for n, call in calls]
        ids = [result.id for result in stamped(outcomes, saved.messages)]
        if message_id not in ids:
            raise ThreadError(
                f"Thread {self._thread_id!r} has no message with the id {message_id!r}. Take "
                "the id from one of its messages or originals."
            )
        for position, call in calls[ids.index(message_id) :]:
            saved.calls[position] = _unknown(call)
        return self._base(_settled(saved), len(self._steps) - 1)

    def _fork_snapshot(self, saved: Saved, index: int, step: int | None) -> Entry:
        """Fork among the messages that a fork began with, or that pruning left."""
        if step is None and index and saved.state:
            raise ThreadError(
                f"Thread {self._thread_id!r} no longer has its state from before that message, "
                "as after pruning. Fork at a later message, or before the first."
            )
        message, earlier = saved.messages[index], saved.messages[:index]
        turn = min(saved.at.turn, sum(one.role == "user" for one in earlier))
        fork = Saved()
        fork.agent, fork.messages = saved.agent, _closed(earlier)
        fork.at = Position(turn=turn)
        if earlier and message.role in ("assistant", "tool"):
            fork.at = _before_model(structs.replace(saved.at, turn=turn, step=1))
        return self._base(fork, step or 0)

    def _replay(self) -> None:
        saved, live = Saved(), set[str | None]()
        for number, (entry, size) in enumerate(self._entries):
            messages, state, at = saved.messages, dict(saved.state), saved.at
            has_updates = any(record.updates for record in saved.calls.values())
            had_no_ids = saved.format < FORMAT
            added = saved.apply(entry, size)
            if entry.format and number:  # It repeats messages of the entries before it.
                if had_no_ids:
                    self._rename(messages, saved.messages)
                added = []
            self._originals += added
            if number == 0 and entry.past:
                self._inherit(entry.past)
            step_before = len(self._steps) - 1
            self._add_step(state if number else self._state_at(step_before), saved.state)

            same_run = number > 0 and saved.at.run == at.run
            self._starts.append(self._starts[-1] if same_run else (number, step_before))

            new = [message for message in added if message.id not in live]
            self._entry_of |= {message.id: number for message in new}
            if number or not _is_snapshot(entry):
                self._place(new, step_before, _starts_turn(at, saved.at) and not has_updates)
            if entry.format or entry.history is not None:
                live = {message.id for message in saved.messages}
            live.update(message.id for message in new)

            if saved.at.phase != "done" or entry.at is not None:
                self._ends[saved.at.turn] = number + 1, len(self._steps) - 1
            if saved.at.phase == "done":
                self._finished = saved.at.turn

    def _place(self, new: Sequence[Message], step_before: int, is_input: bool) -> None:
        """Decide for each message of one entry whether the entry's change of state preceded it.

        It did not precede the first, the tools' results, or the input that starts a turn.
        """
        first = next((message for message in new if message.role != "tool"), None)
        for message in new:
            is_input &= message.role != "assistant"
            changed = not (is_input or message is first or message.role == "tool")
            self._step_of[message.id] = len(self._steps) - 1 if changed else step_before

    def _rename(self, old: Sequence[Message], new: Sequence[Message]) -> None:
        """Format 1 stored no ids, so its messages get other ones from each base. The last count."""
        for one, other in zip(old, new, strict=False):
            if one.id != other.id:
                self._renamed[one.id] = other.id
                self._entry_of[other.id] = self._entry_of.pop(one.id)
                if one.id in self._step_of:
                    self._step_of[other.id] = self._step_of.pop(one.id)

    def _named(self, messages: Iterable[Message]) -> list[Message]:
        named = []
        for message in messages:
            id = message.id
            while id in self._renamed:
                id = self._renamed[id]
            named.append(message if id == message.id else message.replace(id=id))
        return named

    def _inherit(self, past: Sequence[Step]) -> None:
        self._steps = [*past]
        self._step_of = {id: n for n, step in enumerate(past) for id in step.before}

    def _add_step(self, old: dict[str, bytes], new: dict[str, bytes]) -> None:
        if new != old:
            saved, change = Saved(), Entry()
            if old.keys() <= new.keys():
                saved.state = old
            else:  # Only a rewind removes keys, and only a base can say so.
                change.format = FORMAT
            saved.note_state(change, new)
            self._steps.append(Step(change))

    def _state_at(self, step: int) -> dict[str, bytes]:
        saved = Saved()
        for one in self._steps[: step + 1]:
            saved.apply(one.change, 0)
        return saved.state

    def _after(self, count: int) -> Saved:
        """The thread after its first `count` entries."""
        saved = Saved()
        for entry, size in self._entries[:count]:
            saved.apply(entry, size)
        saved.messages = self._named(saved.messages)
        return saved

    def _base(self, saved: Saved, step: int) -> Entry:
        """The first entry of a fork. It has the earlier states, so that it can itself be forked."""
        saved.state = self._state_at(step)
        saved.settled, saved.children, saved.timer = {}, {}, ""
        base = saved.base()
        if saved.state:
            base.past = [Step(one.change) for one in self._steps[: step + 1]]
            for message in saved.messages:
                if message.id is not None and message.id in self._step_of:
                    base.past[min(self._step_of[message.id], step)].before.append(message.id)
        return base


def _is_snapshot(first: Entry) -> bool:
    """Whether forking or pruning wrote a thread's oldest entry, and not its first run."""
    at = first.at or Position()
    return at.turn != 1 or at.replied or not at.run or bool(first.past)


def _unknown(call: ToolCall) -> CallRecord:
    return CallRecord(result=error_result(call, OUTCOME_UNKNOWN).replace(id=os.urandom(12).hex()))


def _closed(messages: Sequence[Message]) -> list[Message]:
    """With a result for each open call, under another id than the one that the original has."""
    filled = repaired(messages)
    return stamped([one if one.id else one.replace(id=os.urandom(12).hex()) for one in filled], ())


def _starts_turn(before: Position, after: Position) -> bool:
    return before.run != after.run or before.phase == "start"


def _came_before(one: Message, message: Message) -> bool:
    """Of two messages of one entry. A summary is newer than the input that it is put before."""
    if isinstance(one, ToolMessage):
        return False  # Its call's record stands for it.
    if one.created_at is None or message.created_at is None:
        return True
    return one.created_at <= message.created_at


def _before_model(at: Position) -> Position:
    run = os.urandom(8).hex()
    return Position(run, at.turn, "before_model", at.step, controls=at.controls, context=at.context)


def _settled(saved: Saved) -> Saved:
    """Make a turn that had not ended a run of its own, which repeats no call of the original.

    Its results stay in their records, since only an agent can apply their updates to the state.
    """
    at, records = saved.at, saved.calls
    saved.calls, saved.answers = {}, {}
    if at.phase in ("done", "start"):
        saved.at = structs.replace(at, run="") if at.phase == "done" else Position(turn=at.turn)
        return saved
    saved.at = structs.replace(at, run=os.urandom(8).hex(), waiting=())
    if at.phase in ("after_model", "tools") and (calls := open_calls(saved.messages)):
        saved.at = structs.replace(saved.at, phase="tools", hook="")
        for position, call in calls.items():
            record = records.get(position, UNTOUCHED)
            [result] = stamped([record.outcome(call)], saved.messages)
            saved.calls[position] = CallRecord(result=result, updates=record.updates)
    return saved
