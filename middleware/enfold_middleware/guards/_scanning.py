"""Rewriting text that arrives in pieces, with the same outcome however it is cut."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

from ._json_text import JsonText, is_prose, unescaped
from ._pacing import SLICE, give_way

Span = tuple[int, int]
Replace = Callable[[str], str]


class Detector(ABC):
    """Finds values in text, and knows which part of an unfinished text it is sure of."""

    context = 0
    """How many characters before a value `spans` may look at."""

    reads_labels = False
    """Whether the key that a value has in a dict is shown to it, as if that were JSON."""

    hint: re.Pattern[str] | None = None
    """Matches one character, and at least one in every value."""

    @abstractmethod
    def spans(self, text: str, start: int, stop: int) -> Iterator[Span]:
        """The values that begin in `text[start:stop]`, in order and without overlap.

        A long search yields an empty span now and then, which gives other tasks a turn.
        """

    async def search(self, text: str, start: int, stop: int) -> Iterable[Span]:
        """`spans`, for a detector that must await them."""
        return self.spans(text, start, stop)

    def clear_until(self, text: str, start: int) -> int:
        """From one quick look at a short text: no value begins between `start` and this index."""
        return start

    def settled(self, text: str) -> int:
        """An index such that no further text can change what begins before it."""
        return 0

    def waits(self, piece: str) -> bool:
        """True if this piece can settle nothing, which spares a look at all that is held."""
        return True


class Stage:
    """One detector at work on one text, which it sees without the escapes of JSON."""

    def __init__(self, detector: Detector, replace: Replace) -> None:
        self._detector = detector
        self._replace = replace
        self._json = JsonText()
        self._held = [""]
        self._offset = 0  # the place in the text where what is held begins
        self._done = 0  # what is held before this place has gone out, and is only context

    async def whole(self, written: str, label: str) -> str:
        text = label + await unescaped(written)
        self._json, self._offset = JsonText(written), -len(label)
        end = len(text) - len(label)
        if not (parts := await self._rewrite(text, end)):
            return written
        await self._copy(end, parts)
        return "".join(parts)

    def skim(self, piece: str, last: bool) -> str | None:
        """`feed` for the usual piece: short prose, with no value in sight. None for any other."""
        detector, held, start = self._detector, self._held, self._done - self._offset
        if len(held) > 1 or len(text := held[0] + piece) > SLICE:
            return None
        stop = len(text) if last else detector.settled(text)
        if detector.clear_until(text, start) < stop or not self._json.skip_prose(piece, self._done):
            return None
        held[0] = text
        if stop <= start:
            return ""
        self._done += stop - start
        if (spare := stop - detector.context) > 0:
            held[0] = text[spare:]
            self._offset += spare
        return text[start:stop]

    async def feed(self, piece: str, last: bool) -> str:
        detector, offset = self._detector, self._offset
        self._json.catch_up(self._held[0], offset)
        piece = await self._json.read(piece, last)
        self._held.append(piece)
        if not last and detector.waits(piece):
            return ""
        text = "".join(self._held)
        stop = offset + (len(text) if last else detector.settled(text))
        parts: list[str] = []
        if stop > self._done and (stop := self._json.around(stop)[0]) > self._done:
            parts = await self._rewrite(text, stop)
            await self._copy(stop, parts)
        self._offset = max(offset, self._done - detector.context)
        self._held = [text[self._offset - offset :]]
        return "".join(parts)

    async def _rewrite(self, text: str, stop: int) -> list[str]:
        """What to write, up to the end of the last value that begins before `stop`."""
        json, offset = self._json, self._offset
        parts: list[str] = []
        for start, end in await self._detector.search(text, self._done - offset, stop - offset):
            if start < end and offset + end > self._done:
                await self._copy(offset + start, parts)
                await json.reach(offset + end)
                start, self._done = self._done, json.around(offset + end)[1]
                parts.append(json.replaced(start, self._done, self._replace))
            await give_way()
        return parts

    async def _copy(self, stop: int, parts: list[str]) -> None:
        """Pass the text on as it is written, up to `stop` or to the number that holds it."""
        json = self._json
        while self._done < stop:
            json.forget(self._done)
            await give_way()
            await json.reach(end := min(stop, self._done + SLICE))
            start, self._done = self._done, json.around(end)[0]
            parts.append(json.written(start, self._done))
            if end == stop:
                return


class Rewriter:
    """Replaces what each of some detectors finds, one detector after the other."""

    def __init__(self, detectors: Sequence[Detector], replace: Replace) -> None:
        self._detectors = detectors
        self._replace = replace

    async def whole(self, text: str, key: str = "") -> str:
        """`key` is what the text is called in the dict that holds it."""
        for detector in self._detectors if text else ():
            label = f'"{key[-40:]}": ' if key and detector.reads_labels else ""
            if len(text) <= SLICE and "\\" not in text:
                start = detector.clear_until(seen := label + text, len(label))
                if start == len(seen):
                    continue
                if is_prose(text):
                    text = self._in_prose(detector, seen, start)[len(label) :]
                    continue
            text = await Stage(detector, self._replace).whole(text, label)
        return text

    def _in_prose(self, detector: Detector, text: str, first: int) -> str:
        """With no JSON around it, a replacement is written as it is."""
        written, done = "", 0
        for start, end in detector.spans(text, first, len(text)):
            if start < end:
                written += text[done:start] + self._replace(text[start:end])
                done = end
        return written + text[done:]

    def stages(self) -> list[Stage]:
        """For one text that arrives in pieces. What one stage lets go is fed to the next."""
        return [Stage(detector, self._replace) for detector in self._detectors]
