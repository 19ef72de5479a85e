"""What a streamed run shows of the model's attempts, and when it takes that back."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from .._api.requests import ModelRequest, RunResult
from .._support.channel import Channel
from .._support.concurrency import task_group
from .._values.deltas import whole_calls, whole_texts
from ..errors import MiddlewareError
from ..events import (
    Delta,
    Emit,
    Event,
    Paused,
    Reply,
    TextDelta,
    ToolCallDelta,
    Withdrawn,
)
from ..messages import AssistantMessage

if TYPE_CHECKING:
    from .view import RunView

T = TypeVar("T")

_SIGN_OF_LIFE = TextDelta("")


class Sink(Protocol):
    """Where events go: a stream's channel, or for a subagent its parent's stream."""

    def offer(self, item: Event) -> bool: ...
    async def put(self, item: Event) -> None: ...


class _Attempt:
    def __init__(self, *, muted: bool = False, holds_arguments: bool = False) -> None:
        self.shown: list[str] = []
        self.written = 0  # the length of the text that the model streamed
        self.reply: AssistantMessage | None = None
        self.muted = muted
        self.holds_arguments = holds_arguments
        self.over = False


class Streamer:
    """Of attempts that overlap, as a hedge's do, the first to send a delta is the one shown."""

    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self.tokens = 0  # an estimate of what models have streamed, shown or not
        self._current: _Attempt | None = None
        self._announced: AssistantMessage | None = None
        self._deferred: AssistantMessage | None = None
        self._owes_arguments = False  # whether some were held back for the guards

    def send(self, event: Event) -> Awaitable[None]:
        return self.sink.put(event)

    async def generate(self, run: RunView, request: ModelRequest) -> AssistantMessage:
        if self._current is not None and self._current.over:
            await self._withdraw()
        plan = run.turn.plan
        attempt = _Attempt(muted=plan.holds_stream, holds_arguments=plan.guards_replies)
        show = self._show_for(attempt)

        async def show_arguments(delta: ToolCallDelta, transform: Emit) -> None:
            await transform(_SIGN_OF_LIFE)  # a `transform_stream` hook may be timing the stream
            if attempt.holds_arguments:
                self._owes_arguments = True
            else:
                await show(delta)

        def produce(transform: Emit) -> Awaitable[AssistantMessage]:
            def emit(delta: Delta | ToolCallDelta) -> Awaitable[None]:
                self.tokens += len(delta.text) // 4 or 1
                if type(delta) is ToolCallDelta:
                    return show_arguments(delta, transform)
                if type(delta) is TextDelta:
                    attempt.written += len(delta.text)
                return transform(delta)

            return request.model.generate(request, emit)

        try:
            attempt.reply = await _transformed(run, produce, show)
            return attempt.reply
        finally:
            attempt.over = True

    def _show_for(self, attempt: _Attempt) -> Emit:
        """What passes an attempt's deltas on, for as long as it is the one shown."""
        sink = self.sink

        async def show(delta: Delta | ToolCallDelta) -> None:
            if attempt.muted or not (delta.text or type(delta) is ToolCallDelta):
                return
            if (current := self._current) is not attempt:
                if current is not None and not current.over:
                    attempt.muted = True
                    return
                self._current = attempt
                if current is not None:
                    await sink.put(Withdrawn())
            if type(delta) is TextDelta:
                attempt.shown.append(delta.text)
            if not sink.offer(delta):
                await sink.put(delta)

        return show

    async def _withdraw(self) -> None:
        if self._current is not None:
            self._current = None
            await self.send(Withdrawn())

    async def after_model(self, run: RunView) -> None:
        reply, plan = run.turn.conversation.last_reply, run.turn.plan
        if reply is None or reply is self._announced:
            await self._withdraw()
        elif not reply.tool_calls and (plan.after_agent or plan.wrap_agent):
            self._deferred = reply  # it may be the answer, which those hooks may yet rewrite
        else:
            await self.announce(run, reply)

    async def catch_up(self, run: RunView) -> None:
        """The run goes on past a deferred reply. Announce it, unless a hook has removed it."""
        reply, self._deferred = self._deferred, None
        if reply is not None and any(kept is reply for kept in reversed(run.state["messages"])):
            await self.announce(run, reply)

    async def finish(self, run: RunView, result: RunResult[Any]) -> None:
        """Announce the answer, if a hook or a tool gave it or it was deferred; or the pause."""
        last = result.messages[-1] if result.messages else None
        answer = last if isinstance(last, AssistantMessage) else AssistantMessage()
        if result.status == "paused" or answer is not self._deferred:
            await self.catch_up(run)
        if result.status == "paused":
            await self._withdraw()
            await self.send(Paused(tuple(result.interrupts)))
            return
        typed = run.agent is not None and run.agent.output_type is not None
        if not typed and isinstance(result.output, str) and result.output != answer.content:
            answer = answer.replace(content=result.output)
        elif not result.output and not self._deferred:
            answer = AssistantMessage()  # the last message may be of an earlier turn
        is_new = answer.content and answer.content != (self._announced and self._announced.content)
        await (self.announce(run, answer) if is_new or self._deferred else self._withdraw())

    async def announce(self, run: RunView, reply: AssistantMessage) -> None:
        """Make the stream agree with a reply that has passed its hooks, then announce it."""
        if not self._has_shown(run, reply):
            await self._withdraw()

            async def replay(emit: Emit) -> None:
                for text in whole_texts(reply):
                    await emit(text)

            await _transformed(run, replay, self._show_for(_Attempt()))
        if self._owes_arguments:
            for delta in whole_calls(reply):
                await self.send(delta)
        self._current, self._announced, self._owes_arguments = None, reply, False
        await self.send(Reply(reply))

    def _has_shown(self, run: RunView, reply: AssistantMessage) -> bool:
        if (current := self._current) is None:
            return False
        if current.reply is None:  # it failed, or lost to another, and may have shown other calls
            return bool(reply.content) and "".join(current.shown) == reply.content
        # If no hook changed the text, a difference is the work of `transform_stream`, and stands.
        # But a model may have streamed text that it then found to be reasoning.
        is_unchanged = current.reply.content == reply.content
        is_unchanged = is_unchanged and current.written <= len(reply.content)
        return "".join(current.shown) == reply.content or (
            is_unchanged and bool(run.turn.plan.transform_stream)
        )


async def _transformed(run: RunView, produce: Callable[[Emit], Awaitable[T]], show: Emit) -> T:
    """Await `produce`, whose deltas go through the `transform_stream` hooks to `show`."""
    hooks = run.turn.plan.transform_stream
    if not hooks:
        return await produce(show)
    channel: Channel[Any] = Channel()
    results: list[T] = []

    async def producer() -> None:
        results.append(await produce(channel.put))
        channel.close()  # not on failure: hooks must not take that for the end, and flush

    async def source() -> AsyncIterator[Delta]:
        while channel.items or await channel.refill():
            yield channel.items.popleft()

    async with task_group() as group, AsyncExitStack() as stack:
        group.start_soon(producer)
        deltas: Any = source()
        stack.push_async_callback(deltas.aclose)
        for hook in hooks:
            deltas = hook.function(deltas, run)
            stack.push_async_callback(deltas.aclose)
        async for delta in deltas:
            if not isinstance(delta, Delta):
                raise MiddlewareError(
                    f"{' or '.join(map(str, hooks))} yielded {type(delta).__name__}. "
                    "Yield a TextDelta or a ReasoningDelta."
                )
            await show(delta)
        channel.close()  # if a hook stopped early, the rest of the reply goes unseen
    return results[0]
