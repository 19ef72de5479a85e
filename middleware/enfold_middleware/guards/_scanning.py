"""Rewriting text that arrives in pieces, with the same outcome however it is cut."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator, Sequence

from enfold import Delta, ReasoningDelta, TextDelta

from ._json_text import JsonText, unescaped
from ._pacing import SLICE, give_way

Span = tuple[int, int]
Replace = Callable[[str], str]


class Detector(ABC):
    """Finds values in text, and knows which part of an unfinished text it is sure of."""

    context = 0
    """How many characters before a value `spans` may look at."""

    reads_labels = False
    """Whether the key that a value has in a dict is shown to it, as if that were JSON."""

    @abstractmethod
    def spans(self, text: str, start: int, stop: int) -> Iterator[Span]:
        """The values that begin in `text[start:stop]`, in order and without overlap.

        A long search yields an empty span now and then, which gives other tasks a turn.
        """

    async def search(self, text: str, start: int, stop: int) -> Iterable[Span]:
        """`spans`, for a detector that must await them."""
        return self.spans(text, start, stop)

    def is_clear(self, text: str, start: int) -> bool:
        """True if one quick look at this short text shows that no value begins from `start` on."""
        return False

    def settled(self, text: str) -> int:
        """An index such that no further text can change what begins before it."""
        return 0

    def waits(self, piece: str) -> bool:
        """True if this piece can settle nothing, which spares a look at all that is held."""
        return True


class _Stage:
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

    def skim(self, piece: str) -> str | None:
        """`feed` for the usual piece: short prose, with no value in sight. None for any other."""
        detector, offset, done = self._detector, self._offset, self._done
        if len(self._held) > 1 or len(self._held[0]) + len(piece) > SLICE:
            return None
        text = self._held[0] + piece
        if not (detector.is_clear(text, done - offset) and self._json.read_prose(piece, done)):
            return None
        stop = offset + detector.settled(text)
        if stop <= done:
            self._held[0] = text
            return ""
        self._done, self._offset = stop, max(offset, stop - detector.context)
        self._held[0] = text[self._offset - offset :]
        return text[done - offset : stop - offset]

    async def feed(self, piece: str, last: bool) -> str:
        detector, offset = self._detector, self._offset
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
            if len(text) > SLICE or "\\" in text or not detector.is_clear(label + text, len(label)):
                text = await _Stage(detector, self._replace).whole(text, label)
        return text

    async def stream(self, deltas: AsyncIterator[Delta]) -> AsyncGenerator[Delta, None]:
        """Text and reasoning are two texts, even where their deltas alternate."""
        stages = {ReasoningDelta: self._stages(), TextDelta: self._stages()}
        async for delta in deltas:
            text = delta.text
            for stage in stages[type(delta)]:
                skimmed = stage.skim(text)
                text = await stage.feed(text, False) if skimmed is None else skimmed
                if not text:
                    break
            if text:
                yield type(delta)(text)
        for kind in (ReasoningDelta, TextDelta):
            text = ""
            for stage in stages[kind]:
                text = await stage.feed(text, True)
            if text:
                yield kind(text)

    def _stages(self) -> list[_Stage]:
        return [_Stage(detector, self._replace) for detector in self._detectors]
