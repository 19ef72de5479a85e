"""Rewriting text that arrives in pieces, with the same outcome however it is cut."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator, Sequence

from enfold import Delta, ReasoningDelta, TextDelta

from ._json_text import JsonText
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

    def settled(self, text: str) -> int:
        """An index such that no further text can change what begins before it."""
        return 0

    def waits(self, piece: str) -> bool:
        """True if this piece can settle nothing, which spares a look at all that is held."""
        return True


class _Stage:
    """One detector at work on one text, which it sees without the escapes of JSON."""

    def __init__(self, detector: Detector, replace: Replace, key: str = "") -> None:
        self._detector = detector
        self._replace = replace
        self._json = JsonText()
        label = f'"{key[-40:]}": ' if key and detector.reads_labels else ""
        self._held = [label]
        self._offset = -len(label)  # the place in the text where what is held begins
        self._done = 0  # what is held before this place has gone out, and is only context

    async def feed(self, piece: str, last: bool) -> str:
        detector, json, offset = self._detector, self._json, self._offset
        piece = await json.read(piece, last)
        self._held.append(piece)
        if not last and detector.waits(piece):
            return ""
        text = "".join(self._held)
        stop = offset + (len(text) if last else detector.settled(text))
        parts: list[str] = []
        if stop > self._done and (stop := json.around(stop)[0]) > self._done:
            for start, end in await detector.search(text, self._done - offset, stop - offset):
                if start < end and offset + end > self._done:
                    await self._copy(json.around(offset + start)[0], parts)
                    start, self._done = self._done, json.around(offset + end)[1]
                    parts.append(json.replaced(start, self._done, self._replace))
                await give_way()
            await self._copy(stop, parts)
        if not last:
            self._offset = max(offset, self._done - detector.context)
            self._held = [text[self._offset - offset :]]
            json.forget(self._done)
        return "".join(parts)

    async def _copy(self, stop: int, parts: list[str]) -> None:
        while self._done < stop:
            start, self._done = self._done, min(stop, self._done + 8 * SLICE)
            parts.append(self._json.written(start, self._done))
            await give_way()


class Rewriter:
    """Replaces what each of some detectors finds, one detector after the other."""

    def __init__(self, detectors: Sequence[Detector], replace: Replace) -> None:
        self._detectors = detectors
        self._replace = replace

    async def whole(self, text: str, key: str = "") -> str:
        """`key` is what the text is called in the dict that holds it."""
        return await _feed(self._stages(key), text, True) if text else text

    async def stream(self, deltas: AsyncIterator[Delta]) -> AsyncGenerator[Delta, None]:
        """Text and reasoning are two texts, even where their deltas alternate."""
        stages = {ReasoningDelta: self._stages(), TextDelta: self._stages()}
        async for delta in deltas:
            if text := await _feed(stages[type(delta)], delta.text, False):
                yield type(delta)(text)
        for kind in (ReasoningDelta, TextDelta):
            if text := await _feed(stages[kind], "", True):
                yield kind(text)

    def _stages(self, key: str = "") -> list[_Stage]:
        return [_Stage(detector, self._replace, key) for detector in self._detectors]


async def _feed(stages: list[_Stage], text: str, last: bool) -> str:
    for stage in stages:
        text = await stage.feed(text, last)
    return text
