"""Rewriting text that arrives in pieces, with the same outcome however it is cut."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence

from anyio.lowlevel import checkpoint

from enfold import Delta, ReasoningDelta, TextDelta

Span = tuple[int, int]
Replace = Callable[[str], str]

_SLICE = 4096  # characters scanned before other tasks get a turn


class Detector(ABC):
    """Finds values in text, and knows which part of an unfinished text it is sure of."""

    context = 0
    """How many characters before a value `spans` may look at."""

    @abstractmethod
    def spans(self, text: str, start: int, stop: int) -> Iterator[Span]:
        """The values that begin in `text[start:stop]`, in order and without overlap."""

    @abstractmethod
    def settled(self, text: str) -> int:
        """An index such that no further text can change what begins before it."""

    def waits(self, piece: str) -> bool:
        """True if this piece can settle nothing, which spares a look at all that is held."""
        return False


class _Stage:
    def __init__(self, detector: Detector, replace: Replace) -> None:
        self._detector = detector
        self._replace = replace
        self._held: list[str] = []
        self._start = 0  # what is held before this index has gone out, and is only context

    def feed(self, piece: str, last: bool) -> str:
        detector = self._detector
        self._held.append(piece)
        if not last and detector.waits(piece):
            return ""
        text, done = "".join(self._held), self._start
        stop = len(text) if last else detector.settled(text)
        parts: list[str] = []
        if stop > done:
            for start, end in detector.spans(text, done, stop):
                parts += text[done:start], self._replace(text[start:end])
                done = end
            parts.append(text[done:stop])
            done = max(done, stop)
        self._start = min(done, detector.context)
        self._held = [text[done - self._start :]]
        return "".join(parts)


class Rewriter:
    """Replaces what each of some detectors finds, one detector after the other."""

    def __init__(self, detectors: Sequence[Detector], replace: Replace) -> None:
        self._detectors = detectors
        self._replace = replace

    async def whole(self, text: str) -> str:
        return await _feed(self._stages(), text, True) if text else text

    async def stream(self, deltas: AsyncIterator[Delta]) -> AsyncGenerator[Delta, None]:
        """Text and reasoning are two texts, even where their deltas alternate."""
        stages = {ReasoningDelta: self._stages(), TextDelta: self._stages()}
        async for delta in deltas:
            if text := await _feed(stages[type(delta)], delta.text, False):
                yield type(delta)(text)
        for kind in (ReasoningDelta, TextDelta):
            if text := await _feed(stages[kind], "", True):
                yield kind(text)

    def _stages(self) -> list[_Stage]:
        return [_Stage(detector, self._replace) for detector in self._detectors]


async def _feed(stages: list[_Stage], text: str, last: bool) -> str:
    parts = []
    for at in range(0, len(text) or 1, _SLICE):
        if at:
            await checkpoint()
        piece = text[at : at + _SLICE]
        for stage in stages:
            piece = stage.feed(piece, last and at + _SLICE >= len(text))
        parts.append(piece)
    return "".join(parts)
