"""A run's history and state, and what of them its thread has yet to store."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import json

from .._journal.format import Entry
from .._journal.journal import Journal
from .._values.files import has_files
from .._values.history import M, is_valid, repaired, stamped
from .._values.input import to_messages
from .._values.state import NOTHING, SPECIAL_KEYS, History, State, StateSchema
from ..errors import StateError
from ..messages import AssistantMessage, Message, ToolMessage

Snapshot = tuple[History, Mapping[str, Any], dict[str, bytes]]

_NO_MESSAGES = History()


class Conversation:
    """Only these methods change it. They replace its values, so each of those is a snapshot."""

    def __init__(self, schema: StateSchema) -> None:
        self.messages = _NO_MESSAGES
        self.last_reply: AssistantMessage | None = None  # a hook may have added messages after it
        self.has_files = False
        self.values: Mapping[str, Any] = NOTHING  # the state's keys other than "messages"
        self.kept: Mapping[str, Any] = NOTHING  # those of the values that no pause undoes
        self._schema = schema
        self._journal: Journal | None = None
        self._state: State | None = None
        self._valid = 0  # how many messages at the start of the history are known to be valid
        self._unsaved: dict[str, bytes] = NOTHING  # the JSON of the keys set since the last commit
        self._rewritten = False  # whether the history was replaced since the last commit
        if schema.defaults:
            self.values = {key: make() for key, make in schema.defaults.items()}

    @property
    def state(self) -> State:
        """Put together only when someone looks."""
        if self._state is None:
            self._state = State(self.values, messages=self.messages)
        return self._state

    def snapshot(self) -> Snapshot:
        return self.messages, self.values, self._unsaved

    def restore(self, snapshot: Snapshot) -> None:
        messages, values, unsaved = snapshot
        self._set_history(messages)
        self.values = {**values, **self.kept}
        self._unsaved = {key: data for key, data in unsaved.items() if key not in self.kept}

    # The history

    def as_recorded(self, message: M) -> M:
        """On a thread, the message with the id and the time that it will have in the history."""
        return message if self._journal is None else stamped([message], self.messages)[0]

    def append(self, messages: Sequence[Message]) -> None:
        if self._journal is not None:
            messages = stamped(messages, self.messages)
        self.messages, self._state = History(self.messages), None
        list.extend(self.messages, messages)
        for message in messages:
            if message.role == "assistant":
                self.last_reply = message  # type: ignore[assignment]
            elif type(message.content) is not str and has_files([message]):
                self.has_files = True

    def append_reply(self, reply: AssistantMessage) -> None:
        if not reply.tool_calls and self._valid == len(self.messages):
            self._valid += 1
        if self._journal is not None:
            [reply] = stamped([reply], self.messages)
        self.messages, self._state, self.last_reply = History(self.messages), None, reply
        list.append(self.messages, reply)

    def append_results(self, results: Sequence[ToolMessage]) -> None:
        """Add one result for each open call, in the order of the calls."""
        if results and self._valid + 1 == len(self.messages):  # all was valid up to their reply
            self._valid += 1 + len(results)
        self.append(results)

    def replace_history(self, messages: Sequence[Message]) -> None:
        if self._journal is not None:
            messages = stamped(messages, ())
        self._set_history(History(messages))
        self._rewritten = True

    def _set_history(self, messages: History) -> None:
        replies = (one for one in reversed(messages) if isinstance(one, AssistantMessage))
        self.messages, self._state, self._valid = messages, None, 0
        self.last_reply, self.has_files = next(replies, None), has_files(messages)

    def make_valid(self) -> History:
        """The history, repaired if need be. Only what is not yet known to be valid is checked."""
        if self._valid != len(self.messages):
            if not is_valid(self.messages, self._valid):
                self.replace_history(repaired(self.messages))
            self._valid = len(self.messages)
        return self.messages

    def is_known_valid(self, messages: Sequence[Message]) -> bool:
        return messages is self.messages and self._valid == len(messages)

    # The state

    def update(self, changes: Mapping[str, Any], *, by_guard: bool = False) -> None:
        """Apply all of a hook's changes, or none."""
        values = self.reduced(self.values, changes)
        data = self.dumped(values)
        added = to_messages(changes["append"]) if "append" in changes else ()
        if "messages" in changes and changes["messages"] is not self.messages:
            self.replace_history(_replacement(self.messages, changes["messages"], by_guard))
        if added:
            self.append(added)
        self._set(values, data)

    def update_in_order(self, updates: Sequence[Mapping[str, Any]]) -> None:
        """Apply the changes of many tool calls, and make the JSON of each key only once."""
        state: dict[str, Any] = dict(self.values)
        changed: dict[str, Any] = {}
        for changes in updates:
            values = self.reduced(state, changes)
            state |= values
            changed |= values
        data = self.dumped(changed)
        self.append([m for changes in updates for m in to_messages(changes.get("append", ()))])
        self._set(changed, data)

    def keep(self, changes: Mapping[str, Any]) -> None:
        """Set keys that are stored however the run ends."""
        if not changes.keys().isdisjoint(SPECIAL_KEYS):
            raise StateError("run.keep sets ordinary keys only. Use run.update for the others.")
        values = self.reduced(self.values, changes)
        data = self.dumped(values)
        self.kept = {**self.kept, **values}
        self.values, self._state = {**self.values, **values}, None
        if self._journal is not None:
            self._journal.keep(data)
            if self._unsaved:
                self._unsaved = {key: old for key, old in self._unsaved.items() if key not in data}

    def _set(self, values: Mapping[str, Any], data: dict[str, bytes]) -> None:
        if not values:
            return
        self.values, self._state = {**self.values, **values}, None
        self._unsaved = self._unsaved | data
        # Once a key is kept, so are its later values, or the earlier one would overwrite them.
        if kept := values.keys() & self.kept.keys():
            self.kept = {**self.kept, **{key: values[key] for key in kept}}
            if self._journal is not None:
                self._journal.keep({key: self._unsaved.pop(key) for key in kept})

    def reduced(self, state: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        """The new value of each ordinary key in `changes`."""
        reducers, values = self._schema.reducers, {}
        for key, value in changes.items():
            if key in SPECIAL_KEYS:
                continue
            if not isinstance(key, str):
                raise StateError(f"The state key {key!r} is not a string. Use one.")
            is_merged = key in reducers and key in state
            values[key] = reducers[key](state[key], value) if is_merged else value
        return values

    def dumped(self, values: Mapping[str, Any]) -> dict[str, bytes]:
        """On a thread, the JSON of the values. One that cannot be stored is a `StateError`."""
        if self._journal is None:
            return {}
        return {key: self._schema.dump(key, value) for key, value in values.items()}

    # The thread

    def load(self, journal: Journal) -> None:
        self._journal, saved, load = journal, journal.saved, self._schema.load
        if saved.state:
            values = {key: load(key, json.decode(data)) for key, data in saved.state.items()}
            self.values = {**self.values, **values}
        if saved.messages:
            self._set_history(History(saved.messages))
            self._valid = len(saved.messages) if saved.at.phase == "done" else 0

    @property
    def has_unsaved_values(self) -> bool:
        return bool(self._unsaved)

    def describe_changes(self, entry: Entry) -> None:
        """Put into `entry` what the thread lacks."""
        assert self._journal is not None
        saved = self._journal.saved
        saved.note_history(entry, self.messages, rewritten=self._rewritten)
        if self._unsaved:
            saved.note_state(entry, self._unsaved)

    def mark_saved(self) -> None:
        self._rewritten, self._unsaved = False, NOTHING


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
