"""All that the loop knows of one run. Hooks and tools see it through `Run`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec

from .._api.run import CALLER
from .._journal.format import CallRecord, Entry, Phase, Position
from .._values.input import to_messages
from .._values.state import NOTHING, History, State
from ..errors import ResumeError, StateError
from ..messages import NO_USAGE, Message, ToolCall, Usage

if TYPE_CHECKING:
    from .._api.requests import RunResult
    from .._api.run import Run
    from .._api.tool import Tool
    from .._journal.journal import Journal
    from .._launch.plans import Plan
    from .._support.asyncio_cancels import NativeCancels
    from .._support.connections import Connections
    from ..agent import Agent
    from ..events import Interrupt
    from ..stores import Status
    from .streaming import Narrator
    from .tools_by_name import ToolsByName

SPECIAL_KEYS = ("jump_to", "append", "messages")
_JUMPS = {"model": "model", "tools": "tools", "end": "end", "__end__": "end"}


@dataclass(slots=True, eq=False, repr=False, match_args=False)
class Turn:
    agent: Agent[Any] | None
    plan: Plan
    tools: ToolsByName
    thread_id: str | None
    context: Any
    has_context: bool = False  # whether one was given, and not made from a schema's defaults
    caller: str | None = field(default_factory=CALLER.get)

    connections: Connections = field(init=False)
    resources: Mapping[int, Any] = NOTHING  # of lifespans, by their owner's id
    parent: Run | None = None
    over: bool = False
    os_thread: int = 0
    cancels: NativeCancels | None = None  # on asyncio

    journal: Journal | None = None
    narrator: Narrator | None = None
    inbox: Callable[[], Sequence[Message]] | None = None  # messages to steer into the run
    locals: dict[Any, Any] | None = None

    # These three are replaced and never changed in place, so whoever holds one has a snapshot.
    messages: History = field(default_factory=History)
    values: Mapping[str, Any] = NOTHING  # the state's other keys
    stored_state: dict[str, bytes] = NOTHING  # JSON of keys this run has set
    _state: State | None = None
    kept: Mapping[str, Any] = NOTHING  # the values that no pause undoes
    rewritten: bool = False  # whether the history was replaced since the last commit
    valid: int = 0  # how many messages at the start of the history are known to be valid
    usage: Usage = NO_USAGE

    run_id: str = ""
    number: int = 0  # of this turn in its thread
    phase: Phase = "start"
    hook: str = ""
    looping: bool = False  # whether a `wrap_agent` hook is waiting for the loop
    step: int = 0
    corrections: int = 0
    jump: str | None = None
    jumped: bool = False
    replied: bool = False
    input: Sequence[Message] = ()
    new_messages: int = 0  # how many the input had
    offered: Sequence[Tool] = ()
    withheld: tuple[str, ...] = ()  # tools that the model called without being offered them
    shadowed: tuple[str, ...] = ()  # tools that a hook had swapped, before a pause or a crash
    calls: dict[int, CallRecord] = NOTHING  # a dict of its own while tools run

    # Under `wrap_agent`: the history before the input, and the input; the loop's last result.
    attempt: tuple[list[Message], list[Message]] | None = None
    settled: RunResult[Any] | None = None

    refusal: ResumeError | None = None  # raised once the questions are safely waiting again

    @property
    def state(self) -> State:
        """Put together only when someone looks."""
        if self._state is None:
            self._state = State(self.values, messages=self.messages)
        return self._state

    def restore(
        self,
        messages: History,
        values: Mapping[str, Any],
        stored: dict[str, bytes],
        jump: str | None,
    ) -> None:
        """Undo the updates of a hook that paused, since it will make them again."""
        self.messages, self.values = messages, {**values, **self.kept}
        self.stored_state = {key: data for key, data in stored.items() if key not in self.kept}
        self._state, self.valid, self.jump = None, 0, jump

    @property
    def id(self) -> str:
        self.run_id = self.run_id or os.urandom(8).hex()
        return self.run_id

    def find_tool(self, name: str) -> Tool | None:
        """One that a hook offered for the last model call only, or one of the agent's."""
        for tool in self.offered:
            if tool.name == name:
                return tool
        return None if name in self.shadowed or name in self.withheld else self.tools.get(name)

    def note_withheld(self, calls: Sequence[ToolCall]) -> None:
        """A model can name a tool that a hook has hidden, as when it sees one in the history."""
        if self.offered is not self.tools.listed:
            hidden = self.tools.keys() - {tool.name for tool in self.offered}
            self.withheld = tuple(sorted(hidden.intersection(call.name for call in calls)))

    def add_usage(self, usage: Usage) -> None:
        self.usage += usage
        if self.parent is not None:
            self.parent._turn.add_usage(usage)

    def append(self, messages: Sequence[Message]) -> None:
        self.messages, self._state = History(self.messages), None
        list.extend(self.messages, messages)

    def replace_history(self, messages: Sequence[Message]) -> None:
        self.messages, self._state = History(messages), None
        self.rewritten, self.valid = True, 0

    def update(self, changes: Mapping[str, Any], *, by_guard: bool = False) -> None:
        """Apply all of a hook's changes, or none."""
        jump = read_jump(changes)
        values, stored = self.reduce(self.state, changes)
        added = to_messages(changes["append"]) if "append" in changes else ()
        if "messages" in changes and changes["messages"] is not self.messages:
            self.replace_history(_replacement(self.messages, changes["messages"], by_guard))
        if added:
            self.append(added)
        if values:
            self.values, self._state = {**self.values, **values}, None
            self.stored_state = self.stored_state | stored
            if not self.kept.keys().isdisjoint(values):
                self._keep(values, stored)
        self.jump = jump or self.jump

    def update_in_order(self, updates: Sequence[Mapping[str, Any]]) -> None:
        """Apply many updates, and make the JSON of each key only once."""
        state: dict[str, Any] = dict(self.values)
        changed: dict[str, Any] = {}
        for changes in updates:
            values = self.reduced(state, changes)
            state |= values
            changed |= values
        stored = self._dumped(changed)
        self.append([m for changes in updates for m in to_messages(changes.get("append", ()))])
        self.values, self.stored_state = state, self.stored_state | stored
        if not self.kept.keys().isdisjoint(changed):
            self._keep(changed, stored)
        for changes in updates:
            self.jump = read_jump(changes) or self.jump

    def keep(self, changes: Mapping[str, Any]) -> None:
        """Set keys that are stored however the run ends."""
        if not changes.keys().isdisjoint(SPECIAL_KEYS):
            raise StateError("run.keep sets ordinary keys only. Use run.update for the others.")
        values, stored = self.reduce(self.values, changes)
        self.values, self._state = {**self.values, **values}, None
        self.kept = {**self.kept, **values}
        self._keep(values, stored)

    def _keep(self, values: Mapping[str, Any], stored: Mapping[str, bytes]) -> None:
        """Once a key is kept, so are its later values, which the older must not overwrite."""
        self.kept = {key: values.get(key, value) for key, value in self.kept.items()}
        if self.journal is not None:
            self.journal.keep({key: data for key, data in stored.items() if key in self.kept})
            self.stored_state = {k: v for k, v in self.stored_state.items() if k not in self.kept}

    def reduce(
        self, state: Mapping[str, Any], changes: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, bytes]]:
        """The new value of each ordinary key and, on a thread, its JSON."""
        values = self.reduced(state, changes)
        return values, self._dumped(values)

    def reduced(self, state: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        reducers, values = self.plan.state_schema.reducers, {}
        for key, value in changes.items():
            if key in SPECIAL_KEYS:
                continue
            if not isinstance(key, str):
                raise StateError(f"The state key {key!r} is not a string. Use one.")
            values[key] = (
                reducers[key](state[key], value) if key in reducers and key in state else value
            )
        return values

    def _dumped(self, values: Mapping[str, Any]) -> dict[str, bytes]:
        if self.journal is None:
            return {}
        return {key: self.plan.state_schema.dump(key, value) for key, value in values.items()}

    def load(self, journal: Journal) -> None:
        """Take up the thread where its journal ends."""
        self.journal = journal
        saved, load = journal.saved, self.plan.state_schema.load
        values = {key: load(key, msgspec.json.decode(data)) for key, data in saved.state.items()}
        self.messages, self.values = History(saved.messages), {**self.values, **values}
        self._state = None
        at = saved.at
        self.run_id, self.number, self.usage = at.run, at.turn, saved.usage
        self.phase, self.hook, self.step = at.phase, at.hook, at.step
        self.input, self.calls, self.shadowed = at.input, dict(saved.calls), at.shadowed
        self.jump, self.replied, self.corrections = at.jump, at.replied, at.corrections
        self.withheld = at.withheld
        self.valid = len(saved.messages) if at.phase == "done" else 0

    async def arrive(self) -> None:
        """Commit on entering a phase, unless the run was resumed in it."""
        assert self.journal is not None
        at = self.journal.saved.at
        if (at.run, at.step, at.phase) != (self.run_id, self.step, self.phase):
            await self.commit("unfinished")

    async def commit(
        self, status: Status, waiting: Sequence[Interrupt] = (), *, release: bool = False
    ) -> None:
        """Record the history, the state and the position. Call it only on a thread."""
        assert self.journal is not None
        saved = self.journal.saved
        entry = Entry(usage=self.usage if self.usage != saved.usage else None)
        saved.note_history(entry, self.messages, rewritten=self.rewritten)
        saved.note_state(entry, self.stored_state)
        entry.at = Position(
            self.id,
            self.number,
            self.phase,
            self.step,
            self.hook,
            tuple(self.input),
            tuple(waiting),
            self.jump,
            self.replied,
            self.corrections if status == "paused" else 0,  # after an error, it starts afresh
            self.shadowed or self._swapped_tools(),
            self.withheld,
            self.plan.controls if status != "done" else (),
            self.has_context and status != "done",
        )
        await self.journal.write(entry, status, release=release)
        self.rewritten, self.stored_state = False, NOTHING

    def _swapped_tools(self) -> tuple[str, ...]:
        """A stand-in cannot be stored, and the real tool must not run in its place."""
        offered = self.offered if self.phase in ("after_model", "tools") else ()
        return tuple(t.name for t in offered if self.tools.get(t.name, t).function != t.function)


def read_jump(changes: Mapping[str, Any]) -> str | None:
    target = changes.get("jump_to")
    if target is None:
        return None
    if not isinstance(target, str) or target not in _JUMPS:
        raise StateError(f'Cannot jump to {target!r}. The targets are "model", "tools" and "end".')
    return _JUMPS[target]


def _replacement(old: Sequence[Message], given: Any, by_guard: bool) -> list[Message]:
    new = to_messages(given)
    # With one message on each side, a rewrite looks the same as a message meant to be added.
    if len(old) == len(new) == 1 and not by_guard and old[0].text not in new[0].text:
        raise StateError(
            'The key "messages" replaces the whole history, and this message would replace the '
            'user\'s first. To add a message, use the key "append". To rewrite input, use '
            "transform_input, or set guard=True on the middleware."
        )
    if (
        old
        and new
        and old[-1] not in reversed(new)
        and [message.role for message in old] != [message.role for message in new]
    ):
        raise StateError(
            'The key "messages" replaces the whole history, and this list would drop the newest '
            'message. To add messages, use the key "append". To start over, set "messages" to [] '
            'and put the new ones under "append".'
        )
    if new and all(message.role == "tool" for message in new):
        # Results are dropped without their call, which would leave nothing: keep the whole group.
        start = next((n for n in range(len(old) - 1, -1, -1) if old[n].role != "tool"), 0)
        return [*old[start : len(old) - len(new)], *new]
    return new
