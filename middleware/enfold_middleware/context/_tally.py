"""A running token count, so that each step measures only the messages that are new."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

from enfold import Message, Run

from ._sizes import TokenCounter

_STATE_KEY = "context_tallies"


class Tally:
    """One middleware's `tokens` for a history, of which it has dealt with those before `start`.

    The owner adjusts both as it drops or edits messages. Within a run, any change to the history
    is noticed. Between runs the tally waits in the state, and is trusted if the history still has
    the same first message, and the same one where the tally ended.
    """

    def __init__(self, key: str, counter: TokenCounter) -> None:
        self._key = key
        self._counter = counter
        self._seen: list[Message] = []
        self.tokens = self.start = 0

    @classmethod
    def of(cls, key: str, messages: list[Message], run: Run, counter: TokenCounter) -> Tally:
        """The run's tally under `key`, brought up to date."""
        tally: Tally | None = run.locals.get((cls, key))
        if tally is None:
            tally = run.locals[cls, key] = cls(key, counter)
            length, check, tokens, start = run.state.get(_STATE_KEY, {}).get(key, (0, 0, 0, 0))
            if 0 < length <= len(messages) and check == _checksum(messages, length):
                tally._seen, tally.tokens, tally.start = messages[:length], tokens, start
        tally._advance(messages)
        return tally

    def count(self, messages: Sequence[Message]) -> int:
        """One by one, so that what is added and later taken away cancels out."""
        return sum(self._counter([message]) for message in messages)

    def save(self, run: Run) -> None:
        if run.thread_id is not None and (length := len(self._seen)):
            mark = [length, _checksum(self._seen, length), self.tokens, self.start]
            run.update({_STATE_KEY: {**run.state.get(_STATE_KEY, {}), self._key: mark}})

    def _advance(self, messages: list[Message]) -> None:
        seen, shared = self._seen, len(self._seen)
        # This is cheap, because lists compare their items by identity before equality.
        if messages[:shared] != seen:
            pairs = enumerate(zip(seen, messages, strict=False))
            shared = next((at for at, (old, new) in pairs if old != new), len(messages))
            if shared < max(self.start, 1):
                shared = self.tokens = self.start = 0
            else:
                self.tokens -= self.count(seen[shared:])
        self.tokens += self.count(messages[shared:])
        self._seen = messages


def _checksum(messages: Sequence[Message], length: int) -> int:
    ends = (messages[0], messages[length - 1])
    sample = [(one.role, len(one.text), one.text[:64], one.text[-64:]) for one in ends]
    return zlib.crc32(ascii(sample).encode())
