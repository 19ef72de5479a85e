"""Placeholders that can be turned back into the values that they stand for."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from itertools import count, islice
from typing import TYPE_CHECKING, Annotated, TypedDict

from enfold import Run

from ._pacing import SLICE, give_way
from ._scanning import Detector, Span

if TYPE_CHECKING:
    from ._sealing import Sealer

Vault = Callable[[Run], MutableMapping[str, str]]

_ANY = re.compile(r"\[\w{1,200}_[0-9a-f]{6}\]")
_PER_TOKEN = 500  # values that are sealed together
_PER_KEY = 50  # tokens in one key of the state, since each change encodes its key anew


def _merged(old: dict[str, str], new: dict[str, str]) -> dict[str, str]:
    """An empty value removes its key."""
    return {key: value for key, value in (old | new).items() if value}


def state_key(label: str, number: int) -> str:
    return f"pii_sealed:{label}:{number}"


class PlaceholderState(TypedDict, total=False):
    pii_placeholders: Annotated[dict[str, str], _merged]  # in the clear, as enfold 0.1 stored them


class Placeholders:
    """One guard's placeholders in one run. The run of a subagent shares those of its parent."""

    def __init__(
        self, label: str, sealer: Sealer, vault: Vault | None, run: Run, parent: Placeholders | None
    ) -> None:
        self.parent = parent
        self._label = label
        self._sealer = sealer
        self._run = run
        self._has_vault = vault is not None
        self._values: MutableMapping[str, str] = (
            parent._values if parent else {} if vault is None else vault(run)
        )
        self._by_value: dict[str, str] = parent._by_value if parent else {}
        self.revealed: Revealed = parent.revealed if parent else Revealed()
        self.hidden: dict[str, str] = {}  # the values that this run has replaced
        self._stored: set[str] = set()  # those in this run's state
        # The sealed tokens that hold those values in the state.
        self._tokens: list[str] = []
        self._others: list[Placeholders] = run.locals.setdefault(Placeholders, [])

    async def load(self, run: Run) -> None:
        if self.parent is None:
            for placeholder in [*self._values]:
                await give_way()
                if self._is_mine(placeholder):
                    self._by_value[self._values[placeholder]] = placeholder
        await self.catch_up()
        self._adopt(self._in_the_clear(run))
        self._others.append(self)

    async def catch_up(self) -> None:
        """Open the tokens that are new to it: the thread's, or those of another specialist."""
        while tokens := self._run.state.get(self._key(), ())[len(self._tokens) % _PER_KEY :]:
            values = self._sealer.open(tokens[0])
            self._adopt(values)
            self._stored.update(values)
            self._tokens.append(tokens[0])
            await give_way()

    async def seal_old(self, run: Run) -> None:
        """Take over the values that an earlier release stored in the clear."""
        if mine := self._in_the_clear(run):
            self._adopt(mine)
            await self.keep(mine)
            run.keep(pii_placeholders=dict.fromkeys(mine, ""))

    def hide(self, value: str, used: dict[str, str]) -> str:
        """The value's placeholder. Both are put into `used`, to be kept."""
        value = _ANY.sub(self._expanded, value)  # such as an email address in a URL
        if (placeholder := self._by_value.get(value)) is None:
            # The caller is part of it, so that one caller cannot test a guess at another's value.
            suffixes = (self._sealer.suffix(self._run.caller, value, n) for n in count())
            names = (f"[{self._label}_{suffix}]" for suffix in suffixes)
            placeholder = next(one for one in names if self._values.get(one, value) == value)
            self._values[placeholder], self._by_value[value] = value, placeholder
        used[placeholder] = self.hidden[placeholder] = value
        return placeholder

    async def keep(self, used: Mapping[str, str]) -> None:
        """Seal what is new into the state of this run, and of those that it was started in."""
        if self._has_vault:
            return
        everything = iter(used.items())
        while some := [*islice(everything, _PER_TOKEN)]:
            await give_way()
            if new := {one: value for one, value in some if one not in self._stored}:
                key, first = self._key(), len(self._tokens) // _PER_KEY * _PER_KEY
                self._tokens.append(self._sealer.seal(new))
                self._run.keep({key: self._tokens[first:]})
                self._stored.update(new)
        if self.parent is not None:
            await self.parent.keep(used)

    def value_of(self, placeholder: str) -> str:
        return self._values.get(placeholder, placeholder)

    def reveal(self, placeholder: str) -> str:
        """The value, for a tool. It is noted, so that it is known again in any surroundings."""
        if (value := self.value_of(placeholder)) != placeholder:
            self.revealed.add(value)
        return value

    def within(self, text: str) -> dict[str, str]:
        return {one: self._values[one] for one in _ANY.findall(text) if one in self._values}

    def covers(self, text: str, start: int, end: int) -> bool:
        """Whether that part of the text is in a placeholder, whose digits may look like a value."""
        bracket = text.rfind("[", max(0, start - 210), start + 1)
        match = _ANY.match(text, bracket) if bracket >= 0 else None
        return match is not None and end <= match.end() and self._expanded(match) != match[0]

    def _expanded(self, match: re.Match[str]) -> str:
        found = match[0]
        return next((one._values[found] for one in self._others if found in one._values), found)

    def _key(self) -> str:
        """The key of the state that takes the next token."""
        return state_key(self._label, len(self._tokens) // _PER_KEY)

    def _in_the_clear(self, run: Run) -> dict[str, str]:
        clear = run.state.get("pii_placeholders", {})
        return {one: value for one, value in clear.items() if self._is_mine(one)}

    def _is_mine(self, placeholder: str) -> bool:
        return placeholder[1:-8] == self._label

    def _adopt(self, values: Mapping[str, str]) -> None:
        for placeholder, value in values.items():
            if self._values.setdefault(placeholder, value) == value:
                self._by_value.setdefault(value, placeholder)


class Revealed(Detector):
    """Finds the values that tools were given, which a pattern can miss in their new surroundings.

    A tool may put a phone number after the word "order", in its result or in a subagent's task.
    """

    def __init__(self) -> None:
        self.values: set[str] = set()
        self._sizes: dict[str, list[int]] = {}  # by the first two characters, the longest first

    def add(self, value: str) -> None:
        self.values.add(value)
        if len(value) not in (sizes := self._sizes.get(value[:2], [])):
            self._sizes[value[:2]] = sorted([*sizes, len(value)], reverse=True)

    def spans(self, text: str, start: int, stop: int) -> Iterator[Span]:
        done = start
        for first in range(start, stop, SLICE):
            for at in range(first, min(stop, first + SLICE)):
                for size in self._sizes.get(text[at : at + 2], ()) if at >= done else ():
                    if self._is_at(text, at, at + size):
                        done = at + size
                        yield at, done
                        break
            yield done, done

    def _is_at(self, text: str, start: int, end: int) -> bool:
        """A short value, such as a name, counts only as a word of its own."""
        if end > len(text) or text[start:end] not in self.values:
            return False
        beside = text[max(0, start - 1) : start] + text[end : end + 1]
        return end - start > 6 or not any(one.isascii() and one.isalnum() for one in beside)


class OutsidePlaceholders(Detector):
    """What another detector finds in a whole text, less its finds inside placeholders."""

    def __init__(self, detector: Detector, placeholders: Placeholders) -> None:
        self._detector = detector
        self._placeholders = placeholders
        self.reads_labels = detector.reads_labels

    def spans(self, text: str, start: int, stop: int) -> Iterator[Span]:
        return self._outside(text, self._detector.spans(text, start, stop))

    async def search(self, text: str, start: int, stop: int) -> Iterable[Span]:
        return self._outside(text, await self._detector.search(text, start, stop))

    def _outside(self, text: str, spans: Iterable[Span]) -> Iterator[Span]:
        for start, end in spans:
            yield start, start if self._placeholders.covers(text, start, end) else end
