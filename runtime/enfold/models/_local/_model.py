"""The embedded model: requests in, chunks out of a worker thread."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio
from anyio.lowlevel import RunVar
from anyio.streams.memory import MemoryObjectSendStream

from ..._api.model import Model
from ..._support.concurrency import task_group
from ..._values.deltas import whole_calls
from ...errors import BadReplyError, ModelError
from ...events import Delta, Emit, TextDelta, ToolCallDelta
from .._common.wire import encode, writing_json
from .._openai.chat_reply import ChatDecoder
from .._openai.chat_request import Dialect, chat_request
from .._profiles import traits_of
from . import _cache, _engine

if TYPE_CHECKING:
    from ..._api.requests import ModelRequest
    from ...messages import AssistantMessage

_turns: RunVar[defaultdict[Path, anyio.Lock]] = RunVar("enfold_local_turns")


class LocalModel(Model):
    """A GGUF model, run in this process. Without `path` it is granite-4.0-350m, fetched once.

    Calls take turns. Other keywords are settings, such as `temperature` and `max_tokens`.
    """

    provider = "local"
    context_window: int

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        context_window: int = 8192,
        settings: Mapping[str, Any] | None = None,
        **more_settings: Any,
    ) -> None:
        if not isinstance(context_window, int) or context_window < 256:
            raise ValueError(f"context_window is 256 tokens or more, not {context_window!r}.")
        self.path = None if path is None else Path(path).expanduser().absolute()
        self.name = self.path.stem if self.path else _cache.NAME
        self.context_window = context_window
        self.traits = traits_of(self.provider, self.name, "chat")
        # A model this small does best when it does not sample, and then may repeat itself for ever.
        defaults = {} if self.path else {"temperature": 0, "max_tokens": 1024}
        self.settings = {**defaults, **(settings or {}), **more_settings}

    def supports_output_schema(self, request: ModelRequest) -> bool:
        return True

    async def generate(self, request: ModelRequest, emit: Emit | None) -> AssistantMessage:
        try:
            if request.output is not None and request.tools:
                return await self._call_or_answer(request, emit)
            return await self._generate(self._encode(request), emit)
        except ModelError as error:
            error.model = self.id
            raise

    async def _call_or_answer(self, request: ModelRequest, emit: Emit | None) -> AssistantMessage:
        """Offer the tools, and if none is called, ask again under the output's schema.

        A schema is a grammar for the whole reply, so it leaves no way to call a tool. And a small
        model that is made to answer through a tool writes prose instead, which it may not end.
        """

        async def calls_only(delta: Delta | ToolCallDelta) -> None:
            if emit is not None:
                await emit(delta if isinstance(delta, ToolCallDelta) else TextDelta(""))

        draft = await self._generate(self._encode(request.replace(output=None)), calls_only)
        if draft.tool_calls:
            return draft
        answer = await self._generate(self._encode(request.replace(tools=[])), emit)
        return answer.replace(usage=draft.usage + answer.usage)

    def _encode(self, request: ModelRequest) -> bytes:
        dialect = Dialect(self.name, self.id, self.traits)
        with writing_json():
            body, _ = chat_request(request, dialect, self.settings, stream=True)
            # Each report of progress through the prompt is a chance to cancel.
            return encode(body | {"return_progress": True})

    async def _generate(self, body: bytes, emit: Emit | None) -> AssistantMessage:
        decoder = ChatDecoder(self.id, self.id, traits=self.traits)
        # The buffer holds any one reply. So a slow reader cannot keep others from their turn,
        # and a stream hook can itself ask this model.
        send, chunks = anyio.create_memory_object_stream[bytes](4 * self.context_window)
        with send, chunks:
            async with task_group() as group:
                group.start_soon(self._produce, body, send)
                with chunks:  # closing it is what stops the generation
                    async for chunk in chunks:
                        for delta in decoder.feed(chunk):
                            if emit is not None:
                                await emit(delta)
        if not decoder.is_complete():
            raise BadReplyError("llama.cpp stopped before the end of the reply.")
        held_back, reply = decoder.flush(), decoder.message()
        if emit is not None:
            for delta in (*held_back, *whole_calls(reply, decoder.streamed.with_arguments)):
                await emit(delta)
        return reply

    async def _produce(self, body: bytes, send: MemoryObjectSendStream[bytes]) -> None:
        def offer(chunk: bytes) -> bool:
            try:
                send.send_nowait(chunk)
            except (anyio.BrokenResourceError, anyio.WouldBlock):
                return True
            return False

        def take(chunk: bytes) -> bool:
            return anyio.from_thread.run_sync(offer, chunk)

        path, window = self.path or _cache.default_path(), self.context_window
        with send:
            async with _turn(path):
                if not _engine.is_loaded(path, window):
                    if self.path is None:
                        await _cache.fetch(path)
                    await anyio.to_thread.run_sync(_engine.load, path, window)
                await anyio.to_thread.run_sync(_engine.complete, path, window, body, take)


def _turn(path: Path) -> anyio.Lock:
    """Calls wait here, where they hold no thread and can be cancelled, and not in llama.cpp."""
    locks = _turns.get(None)
    if locks is None:
        _turns.set(locks := defaultdict(anyio.Lock))
    return locks[path]
