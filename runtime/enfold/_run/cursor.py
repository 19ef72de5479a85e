"""A run's place in the loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .._journal.format import Phase, Position
from ..errors import StateError
from ..messages import Message

TO_AGENT = "agent:"
_JUMPS = {"model": "model", "tools": "tools", "end": "end", "__end__": "end"}


class Cursor:
    """The loop moves it. `phase` always names what comes next, so a run can go on from anywhere."""

    agents: tuple[str, ...] = ()  # as in `Position`

    def __init__(self) -> None:
        self.phase: Phase = "start"
        self.step = 0
        self.hook = ""  # the label of the node hook that is running, or that paused
        self.jump: str | None = None  # where a hook has asked to go
        self.corrections = 0  # how often in a row the model was told that it is wrong
        self.replied = False  # whether the model has replied in this run
        self.input: Sequence[Message] = ()  # until the first phase puts it into the history
        self.input_length = 0

    @classmethod
    def at(cls, position: Position) -> Cursor:
        """The cursor of a stored run."""
        cursor = cls()
        cursor.phase, cursor.step, cursor.hook = position.phase, position.step, position.hook
        cursor.jump, cursor.corrections = position.jump, position.corrections
        cursor.replied, cursor.input = position.replied, position.input
        if position.agents:
            cursor.agents = position.agents
        return cursor

    def give_input(self, messages: Sequence[Message]) -> None:
        self.input, self.input_length = messages, len(messages)

    def request_jump(self, target: str | None) -> None:
        self.jump = target or self.jump

    def reset_jump(self, target: str | None) -> None:
        self.jump = target

    def rewind(self) -> None:
        """Go back to the first phase. The steps go on counting, so their positions stay unique."""
        self.phase, self.hook, self.jump = "start", "", None


def read_jump(changes: Mapping[str, Any]) -> str | None:
    target = changes.get("jump_to")
    if target is None:
        return None
    if isinstance(target, str) and target.startswith(TO_AGENT):
        return target
    if not isinstance(target, str) or target not in _JUMPS:
        raise StateError(f'Cannot jump to {target!r}. The targets are "model", "tools" and "end".')
    return _JUMPS[target]
