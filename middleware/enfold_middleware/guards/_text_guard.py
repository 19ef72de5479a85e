"""Guards that find values in text and replace them."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from functools import cached_property
from typing import Any, cast

from enfold import AssistantMessage, Delta, File, Message, ReasoningDelta, Run, TextDelta, ToolCall

from ._guard import Guard, M, Source
from ._pacing import SLICE, give_way
from ._scanning import Detector, Rewriter, Stage


class TextGuard(Guard):
    _detectors: Sequence[Detector]
    _category: str
    _hint: re.Pattern[str] | None = None  # as a `Detector` has, for all that the guard looks for
    strategy: str

    @abstractmethod
    def _replace(self, value: str) -> str:
        """What stands in for a value."""

    @cached_property
    def _replacer(self) -> Rewriter:
        """It takes the values out, even where the strategy is to block."""
        return Rewriter(self._detectors, self._replace)

    def _rewriter(self, source: Source, role: str) -> Rewriter:
        # A client may send an earlier reply back. To block that would block every later turn.
        if self.strategy != "block" or (source == "input" and role != "user"):
            return self._replacer

        def block(value: str) -> str:
            raise self._blocked(source, self._category)

        return Rewriter(self._detectors, block)

    def _is_clear(self, message: Message) -> bool:
        text = message.content
        if self._hint is None or message.metadata or not isinstance(text, str):
            return False
        if isinstance(message, AssistantMessage):
            text += message.reasoning
            for call in message.tool_calls:
                text += f"{call.args}{call.broken_args or ''}"
        # An escape, such as \u0040, may hide the character that the hint looks for.
        return len(text) <= SLICE and "\\" not in text and not self._hint.search(text)

    async def _screen(self, message: M, source: Source, run: Run) -> M:
        return await rewrite_message(message, self._rewriter(source, message.role))

    async def transform_stream(
        self, deltas: AsyncIterator[Delta], run: Run
    ) -> AsyncIterator[Delta]:
        """Text and reasoning are two texts, even where their deltas alternate."""
        rewriter = await self._stream_rewriter(run)
        stages: dict[type[Delta], list[Stage]] = defaultdict(rewriter.stages)
        async for delta in deltas:
            kind, text = type(delta), delta.text
            for stage in stages[kind]:
                skimmed = stage.skim(text, False)
                text = await stage.feed(text, False) if skimmed is None else skimmed
                if not text:
                    break
            else:
                yield kind(text)
        for kind in (ReasoningDelta, TextDelta):
            text = ""
            for stage in stages.get(kind, ()):
                skimmed = stage.skim(text, True)
                text = await stage.feed(text, True) if skimmed is None else skimmed
            if text:
                yield kind(text)

    async def _stream_rewriter(self, run: Run) -> Rewriter:
        return self._rewriter("output", "assistant")


async def rewrite_message(message: M, rewriter: Rewriter) -> M:
    old: Message = message
    changes: dict[str, Any] = {}
    if old.content and (content := await rewrite_data(old.content, rewriter)) != old.content:
        changes["content"] = content
    if old.metadata and (metadata := await rewrite_data(old.metadata, rewriter)) != old.metadata:
        changes["metadata"] = metadata
    if isinstance(old, AssistantMessage):
        if old.reasoning and (reasoning := await rewriter.whole(old.reasoning)) != old.reasoning:
            changes["reasoning"] = reasoning
        calls = old.tool_calls and tuple([await rewrite_call(c, rewriter) for c in old.tool_calls])
        if calls != old.tool_calls:
            changes["tool_calls"] = calls
    return cast(M, old.replace(**changes)) if changes else message


async def rewrite_call(call: ToolCall, rewriter: Rewriter) -> ToolCall:
    args = await rewrite_data(call.args, rewriter)
    broken = call.broken_args and await rewriter.whole(call.broken_args)
    if (args, broken) == (call.args, call.broken_args):
        return call
    return call.replace(args=args, broken_args=broken)


async def rewrite_file(file: File, rewriter: Rewriter) -> File:
    """The name of any file is rewritten, and the content of a text file."""
    if (name := await rewriter.whole(file.name)) != file.name:
        file = file.replace(name=name)
    text = file.text
    if text is None or (rewritten := await rewriter.whole(text)) == text:
        return file
    # The file's own charset may lack the characters of a replacement, so it becomes UTF-8.
    return File(rewritten.encode(errors="replace"), file.media_type.partition(";")[0].strip(), name)


async def rewrite_data(data: Any, rewriter: Rewriter, key: str = "") -> Any:
    """JSON data of the same shape. A number that is a value, as a card's may be, turns text."""
    await give_way()
    if isinstance(data, str):
        return await rewriter.whole(data, key)
    if isinstance(data, File):
        return await rewrite_file(data, rewriter)
    if type(data) in (int, float):
        text = await rewriter.whole(str(data), key)
        return data if text == str(data) else text
    if isinstance(data, list | tuple):
        items = [await rewrite_data(item, rewriter, key) for item in data]
        return items if isinstance(data, list) else tuple(items)
    if isinstance(data, dict):
        rewritten: dict[Any, Any] = {}
        for old, value in data.items():
            new = await rewrite_data(old, rewriter)
            if new in rewritten:  # two keys got the same replacement
                new = f"{new} ({len(rewritten) + 1})"
            rewritten[new] = await rewrite_data(value, rewriter, str(old))
        return rewritten
    return data
