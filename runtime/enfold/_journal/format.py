"""The stored form of a thread: JSON entries, each with only what is new, and how they add up.

Stored data must open in every later release. Add only fields with defaults; for anything that
an older release would misread, raise `FORMAT` and keep reading the old form.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct, field, structs

from .._values.history import NOT_RUN, OUTCOME_UNKNOWN, derived_id, error_result
from .._values.untagged import tag_images
from ..errors import StoreFormatError
from ..events import Interrupt
from ..messages import NO_USAGE, Message, ToolCall, ToolMessage, Usage

FORMAT = 2
_SMALL_VALUE = 256  # A dict of up to so many bytes is quicker to store whole than to compare.

Phase = Literal[
    "start", "before_agent", "before_model", "model", "after_model", "tools", "after_agent", "done"
]


class Position(Struct, frozen=True, omit_defaults=True):
    """Where a run goes on. `hook` names a paused node hook; `input` waits for `wrap_agent`.

    `controls` names those that the run had, and `context` says whether it had a context.
    `unsent` counts the newest messages, which a model refused for their size without ever
    having accepted them. `agents` names those who have had the run, in order, once a specialist
    has; the first agent is "".
    """

    run: str = ""
    turn: int = 0
    phase: Phase = "done"
    step: int = 0
    hook: str = ""
    input: tuple[Message, ...] = ()
    waiting: tuple[Interrupt, ...] = ()
    jump: str | None = None
    replied: bool = False
    corrections: int = 0
    shadowed: tuple[str, ...] = ()
    withheld: tuple[str, ...] = ()
    controls: tuple[str, ...] = ()
    context: bool = False
    unsent: int = 0
    agents: tuple[str, ...] = ()


_NOWHERE = Position()


class CallRecord(Struct, frozen=True, omit_defaults=True):
    """What is known of one tool call of the current step."""

    started: bool = False
    repeatable: bool = False
    result: ToolMessage | None = None
    updates: tuple[dict[str, Any], ...] = ()
    invalid: bool = False
    waiting: tuple[Interrupt, ...] = ()
    asked_by_hook: bool = False
    children: dict[str, Raw] = {}  # where format 1 had the journals of paused subagents

    def outcome(self, call: ToolCall) -> ToolMessage:
        """What to tell the model if the call goes no further."""
        return self.result or error_result(call, OUTCOME_UNKNOWN if self.started else NOT_RUN)


UNTOUCHED = CallRecord()


class Answer(Struct, frozen=True, omit_defaults=True):
    """How a question of the thread's turn number `turn` was settled, when, and by whom."""

    question: Interrupt
    turn: int
    created_at: float
    value: Any = None
    by: str | None = None
    expired: bool = False


class Kept(Struct, frozen=True, tag_field="role", tag="kept"):
    """Stands for a slice of the history as it was."""

    start: int
    stop: int


class Recorded(Struct, frozen=True, tag_field="role", tag="recorded"):
    """Stands for the result in a call's record."""

    call: int


Piece = Message | Kept | Recorded


class Entry(Struct, omit_defaults=True):
    """`format` marks a base, which starts from nothing. `history` replaces and `add` appends.

    Of the state, `set` replaces values, `extend` appends to lists and `merge` updates dicts.
    `agent` is given when it changes. Only the first entry of a fork has a `past`. `cancelled` says
    that somebody stopped the run, and holds until the run moves on. So does `timer`, the id of the
    mail that ends a pause when a question expires. `answers` last for a run, `settled` for good.
    """

    format: int = 0
    history: list[Piece] | None = None
    add: list[Piece] = []
    set: dict[str, Raw] = {}
    extend: dict[str, Raw] = {}
    merge: dict[str, dict[str, Raw]] = {}
    at: Position | None = None
    usage: Usage | None = None
    calls: dict[int, CallRecord] = {}
    answers: dict[str, Any] = {}
    agent: str | None = None
    past: list[Step] = []
    cancelled: bool | None = None
    settled: list[Answer] = []
    timer: str = ""
    children: list[ChildEntry] = []
    kept: list[str] = []  # keys of the state that `run.keep` has set, and that no rewind undoes

    @property
    def moves_on(self) -> bool:
        return bool(self.at is not None or self.calls or self.answers or self.cancelled)


class ChildEntry(Struct, array_like=True):
    """An entry of the subagent `key`, which works for the call at the position `call`."""

    call: int
    key: str
    entry: Entry


class Step(Struct, omit_defaults=True):
    """A change of the state, and the ids of the messages that were added before the next."""

    change: Entry = field(default_factory=Entry)
    before: list[str] = []


class _Version(Struct):
    format: int = 0


encode = msgspec.json.Encoder().encode
fields_of = msgspec.json.Decoder(dict[str, Raw]).decode


def damaged(thread_id: str, problem: object) -> StoreFormatError:
    return StoreFormatError(
        f"An entry of thread {thread_id!r} is damaged: {problem}. Restore it from a backup, "
        "or delete the thread."
    )


def decode(data: bytes, thread_id: str) -> Entry:
    try:
        try:
            entry = msgspec.json.decode(data, type=Entry)
        except msgspec.ValidationError:
            entry = Entry(msgspec.json.decode(data, type=_Version).format)
            if entry.format <= FORMAT:
                tagged = encode(tag_images(msgspec.json.decode(data), Entry))
                entry = msgspec.json.decode(tagged, type=Entry)
    except msgspec.DecodeError as error:
        raise damaged(thread_id, error) from None
    if entry.format > FORMAT:
        raise StoreFormatError(
            f"Thread {thread_id!r} has format {entry.format}, and this enfold reads up to "
            f"{FORMAT}. Upgrade enfold."
        )
    return entry


class Saved:
    """A thread as its entries add up. State values stay JSON, so that runs never share them."""

    __slots__ = (
        "_seed", "_unnamed", "agent", "answers", "at", "calls", "cancelled", "children", "format",
        "kept", "messages", "parts", "settled", "size", "state", "timer", "usage",
    )  # fmt: skip

    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        self.messages: list[Message] = []
        self.state: dict[str, bytes] = {}
        self.at = _NOWHERE
        self.usage = NO_USAGE
        self.calls: dict[int, CallRecord] = {}
        self.children: dict[int, dict[str, Saved]] = {}  # of the calls that have no result yet
        self.answers: dict[str, Any] = {}
        self.format = FORMAT  # of the newest base
        self.size = 0  # bytes of entries from the newest base on
        self.agent: str | None = None
        self.cancelled = False
        self.settled: dict[str, Answer] = {}  # by the id of the question, in the order given
        self.timer = ""
        self.kept: tuple[str, ...] = ()
        self.parts: dict[str, int] = {}  # the number of the entry that keeps each large part
        self._seed, self._unnamed = "", 0

    def read(self, entries: Iterable[tuple[bytes, dict[str, int]]], thread_id: str) -> None:
        for data, parts in entries:
            self.apply(decode(data, thread_id), len(data))
            self.parts |= parts

    def apply(self, entry: Entry, size: int) -> list[Message]:
        """Take in an entry, and return the messages that it brought."""
        if entry.format:
            self._clear()
            self.format = entry.format
            if entry.at is not None:
                self._seed = f"{entry.at.run}/{entry.at.step}/{size}"
        self.size += size
        added: list[Message] = []
        if entry.history is not None:
            self.messages = self._resolve(entry.history, added)
        if entry.add:
            self.messages += self._resolve(entry.add, added)
        if entry.agent is not None:
            self.agent = entry.agent
        if entry.set or entry.extend or entry.merge:
            self._change_state(entry)
        if (at := entry.at) is not None:
            if at.run != self.at.run or at.phase == "done":
                self.answers = {}
            if at.phase != self.at.phase or at.step != self.at.step or at.run != self.at.run:
                self.calls, self.children = {}, {}
            self.at, self.cancelled = at, False
            if at.waiting:
                self._ask_anew(at.waiting)
        if entry.cancelled is not None:
            self.cancelled = entry.cancelled
        if entry.usage is not None:
            self.usage = entry.usage
        if entry.calls:
            for position, record in entry.calls.items():
                self._note_call(position, record)
        for child in entry.children:
            self._child(child.call, child.key).apply(child.entry, 0)
        if entry.answers:
            self.answers |= entry.answers
        if entry.kept:
            self.kept += tuple(entry.kept)
        for answer in entry.settled:
            self.settled[answer.question.id] = answer
        if entry.timer or (self.timer and entry.moves_on):
            self.timer = entry.timer
        return added

    def _change_state(self, entry: Entry) -> None:
        state = self.state
        for key, value in entry.set.items():
            state[key] = bytes(value)
        for key, items in entry.extend.items():
            state[key] = b"%b,%b" % (state[key][:-1], bytes(items)[1:])
        for key, fields in entry.merge.items():
            state[key] = encode(fields_of(state[key]) | fields)

    def _note_call(self, position: int, record: CallRecord) -> None:
        for key, data in record.children.items():
            self._child(position, key).apply(decode(bytes(data), "of a subagent"), len(data))
        self.calls[position] = structs.replace(record, children={}) if record.children else record
        if record.result is not None:
            self.children.pop(position, None)
        if record.waiting:
            self._ask_anew(record.waiting)

    def _child(self, position: int, key: str) -> Saved:
        children = self.children.setdefault(position, {})
        return children.get(key) or children.setdefault(key, Saved())

    def _ask_anew(self, interrupts: Iterable[Interrupt]) -> None:
        for interrupt in interrupts:
            self.answers.pop(interrupt.id, None)
            self.settled.pop(interrupt.id, None)

    def _resolve(self, pieces: Iterable[Piece], added: list[Message]) -> list[Message]:
        messages: list[Message] = []
        for piece in pieces:
            if isinstance(piece, Kept):
                messages += self.messages[piece.start : piece.stop]
                continue
            message = self.calls[piece.call].result if isinstance(piece, Recorded) else piece
            if message is None:
                continue
            if message.id is None:
                # Format 1 stored no ids. Every reader counts from the same base to the same id,
                # and the first write of format 2 stores it.
                self._unnamed += 1
                message = message.replace(id=derived_id(f"{self._seed}/{self._unnamed}"))
            messages.append(message)
            added.append(message)
        return messages

    def interrupts(self) -> tuple[Interrupt, ...]:
        """The questions that have no answer yet."""
        asked = [*self.at.waiting]
        for position in sorted(self.calls):
            asked += self.calls[position].waiting
        return tuple([one for one in asked if one.id not in self.answers])

    def status(self) -> Literal["done", "paused", "unfinished", "cancelled"]:
        if self.at.phase == "done":
            return "done"
        return "paused" if self.interrupts() else "cancelled" if self.cancelled else "unfinished"

    def base(self) -> Entry:
        return Entry(
            FORMAT,
            add=[*self.messages],
            set={key: Raw(value) for key, value in self.state.items()},
            at=self.at,
            usage=self.usage,
            calls=dict(self.calls),
            answers=dict(self.answers),
            agent=self.agent,
            cancelled=self.cancelled or None,
            settled=[*self.settled.values()],
            timer=self.timer,
            kept=[*self.kept],
            children=[
                ChildEntry(position, key, child.base())
                for position, children in self.children.items()
                for key, child in children.items()
            ],
        )

    def forget_what_was_answered(self) -> None:
        """Of the questions of runs that are over, keep only who settled them, and when."""
        for id, one in self.settled.items():
            if id not in self.answers:
                question = structs.replace(one.question, payload=None)
                self.settled[id] = structs.replace(one, question=question, value=None)

    def note_history(self, entry: Entry, messages: list[Message], *, rewritten: bool) -> None:
        """Put into `entry` what turns the saved history into `messages`."""
        if not rewritten and not self.calls:
            entry.add = [*messages[len(self.messages) :]]
            return
        results = {id(record.result): n for n, record in self.calls.items()}
        known = {id(old): n for n, old in enumerate(self.messages)} if rewritten else {}
        pieces: list[Piece] = []
        for message in messages if rewritten else messages[len(self.messages) :]:
            if (index := known.get(id(message))) is None:
                position = results.get(id(message))
                pieces.append(message if position is None else Recorded(position))
            elif pieces and isinstance(last := pieces[-1], Kept) and last.stop == index:
                pieces[-1] = Kept(last.start, index + 1)
            else:
                pieces.append(Kept(index, index + 1))
        if rewritten:
            entry.history = pieces
        else:
            entry.add = pieces

    def note_state(self, entry: Entry, state: dict[str, bytes]) -> None:
        """Put into `entry` what turns the saved state into `state`."""
        for key, new in state.items():
            old = self.state.get(key, b"")
            if new == old:
                continue
            if old[:1] == b"[" and new.startswith(old[:-1] + b","):
                entry.extend[key] = Raw(b"[" + new[len(old) :])
                continue
            if len(new) > _SMALL_VALUE and old[:1] == new[:1] == b"{":
                before, after = fields_of(old), fields_of(new)
                if [*after][: len(before)] == [*before]:
                    entry.merge[key] = {k: v for k, v in after.items() if before.get(k) != v}
                    continue
            entry.set[key] = Raw(new)
