"""What a streamed run shows of the model's attempts, and when it takes that back."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing
from typing import Any, TypeVar

from .._api.requests import ModelRequest, RunResult
from .._api.run import Run
from .._support.channel import Channel
from .._support.concurrency import task_group
from ..errors import MiddlewareError
from ..events import Delta, Emit, Event, Paused, ReasoningDelta, Reply, TextDelta, Withdrawn
from ..messages import AssistantMessage

T = TypeVar("T")


class _Attempt:
    def __init__(self) -> None:
        self.shown: list[str] = []
        self.reply: AssistantMessage | None = None
        self.muted = False
        self.over = False


class Narrator:
    """Of attempts that overlap, as a hedge's do, the first to speak has the stream."""

    def __init__(self, stream: Channel[Event]) -> None:
        self.tokens = 0  # an estimate of what models have streamed, shown or not
        self._stream = stream
        self._speaker: _Attempt | None = None
        self._told: AssistantMessage | None = None
        self._deferred: AssistantMessage | None = None

    def send(self, event: Event) -> Awaitable[None]:
        return self._stream.put(event)

    async def generate(self, request: ModelRequest) -> AssistantMessage:
        run, model = request.run, request.model
        if self._speaker is not None and self._speaker.over:
            await self._withdraw()
        attempt = _Attempt()
        attempt.muted = run._turn.plan.holds_stream

        def produce(emit: Emit) -> Awaitable[AssistantMessage]:
            def counted(delta: Delta) -> Awaitable[None]:
                self.tokens += len(delta.text) // 4 or 1
                return emit(delta)

            return model.generate(request, counted)

        try:
            attempt.reply = await _transformed(run, produce, self._voice(attempt))
            return attempt.reply
        finally:
            attempt.over = True

    def _voice(self, attempt: _Attempt) -> Emit:
        stream = self._stream

        async def show(delta: Delta) -> None:
            if not delta.text or attempt.muted:
                return
            if (speaker := self._speaker) is not attempt:
                if speaker is not None and not speaker.over:
                    attempt.muted = True
                    return
                self._speaker = attempt
                if speaker is not None:
                    await stream.put(Withdrawn())
            if type(delta) is TextDelta:
                attempt.shown.append(delta.text)
            if not stream.offer(delta):
                await stream.put(delta)

        return show

    async def _withdraw(self) -> None:
        if self._speaker is not None:
            self._speaker = None
            await self.send(Withdrawn())

    async def after_model(self, run: Run) -> None:
        newest = (m for m in reversed(run.state["messages"]) if isinstance(m, AssistantMessage))
        reply, plan = next(newest, None), run._turn.plan
        if reply is None or reply is self._told:
            await self._withdraw()
        elif not reply.tool_calls and (plan.after_agent or plan.call_agent):
            self._deferred = reply  # it may be the answer, which those hooks may yet rewrite
        else:
            await self._tell(run, reply)

    async def catch_up(self, run: Run) -> None:
        """The run goes on past a deferred reply. Tell it, unless a hook has removed it."""
        reply, self._deferred = self._deferred, None
        if reply is not None and any(kept is reply for kept in reversed(run.state["messages"])):
            await self._tell(run, reply)

    async def finish(self, run: Run, result: RunResult[Any]) -> None:
        """Tell the answer, if a hook or a tool gave it or it was deferred; or the pause."""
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
        is_new = answer.content and answer.content != (self._told and self._told.content)
        await (self._tell(run, answer) if is_new or self._deferred else self._withdraw())

    async def _tell(self, run: Run, reply: AssistantMessage) -> None:
        """Make the stream agree with a reply that has passed its hooks, then announce it."""
        speaker = self._speaker
        original = speaker and speaker.reply
        # If no hook changed the text, a difference is the work of `transform_stream`, and stands.
        if speaker is None or not (
            "".join(speaker.shown) == reply.content
            or (original and original.content == reply.content and run._turn.plan.transform_stream)
        ):
            await self._withdraw()

            async def replay(emit: Emit) -> None:
                if reply.reasoning:
                    await emit(ReasoningDelta(reply.reasoning))
                if reply.content:
                    await emit(TextDelta(reply.content))

            await _transformed(run, replay, self._voice(_Attempt()))
        self._speaker, self._told = None, reply
        await self.send(Reply(reply))


async def _transformed(run: Run, produce: Callable[[Emit], Awaitable[T]], show: Emit) -> T:
    """Await `produce`, whose deltas go through the `transform_stream` hooks to `show`."""
    hooks = run._turn.plan.transform_stream
    if not hooks:
        return await produce(show)
    channel = Channel[Delta]()
    results: list[T] = []

    async def producer() -> None:
        results.append(await produce(channel.put))
        channel.close()  # not on failure: hooks must not take that for the end, and flush

    async def source() -> AsyncIterator[Delta]:
        while channel.items or await channel.refill():
            yield channel.items.popleft()

    async with task_group() as group, AsyncExitStack() as stack:
        group.start_soon(producer)
        deltas: Any = await stack.enter_async_context(aclosing(source()))
        for hook in hooks:
            deltas = await stack.enter_async_context(aclosing(hook.function(deltas, run)))
        async for delta in deltas:
            if not isinstance(delta, Delta):
                raise MiddlewareError(
                    f"{' or '.join(map(str, hooks))} yielded {type(delta).__name__}. "
                    "Yield a TextDelta or a ReasoningDelta."
                )
            await show(delta)
        channel.close()  # if a hook stopped early, the rest of the reply goes unseen
    return results[0]
