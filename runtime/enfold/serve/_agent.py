"""An agent as the target of the routes: whose thread is whose, and how a run is made."""

from __future__ import annotations

from collections.abc import AsyncIterator, Hashable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from hashlib import sha256
from typing import Any
from urllib.parse import quote

from msgspec import Struct

from .._api.requests import RunResult
from .._launch.event_stream import EventStream
from .._launch.runner import PreparedRun, describe, new_messages
from .._values.context import checked_context
from ..actors import Actors, TurnEvents
from ..agent import Agent
from ..errors import ContextError, StateError
from ..events import Interrupt
from ..messages import Message
from ._admission import Admission
from ._approvals import offered
from ._cancelling import Cancellable
from ._errors import Refusal
from ._incoming import input_schema, read_input
from ._outgoing import Answer, Transcript, answer, answer_schema, chunk, last_chunk
from ._policy import Policy
from ._retries import Retries
from ._routing import Caller
from ._target import MAX_THREAD_ID, Chunks, Configurable, Target, Watcher


class RunRequest(Struct):
    """A checked request. With no `messages`, it resumes its thread with `answers`."""

    thread_id: str | None  # the caller's name for the thread
    key: str | None  # the store's
    context: Any
    messages: list[Message] | None = None
    state: Mapping[str, Any] | None = None
    answers: Mapping[str, Any] | None = None
    repeatable: bool = True  # False once sending it again could run a tool a second time

    def as_resume(self) -> RunRequest:
        return RunRequest(self.thread_id, self.key, self.context)


def prefix_of(caller: Caller) -> str:
    """How the store's ids of a caller's threads begin. No client can put a "/" into an id."""
    if caller.identity is None:
        return ""
    name = quote(caller.identity, safe="@")
    return f"{name if len(name) <= 256 else '#' + sha256(name.encode()).hexdigest()}/"


def key_of(caller: Caller, thread_id: str) -> str:
    unfit = "/" in thread_id or thread_id in (".", "..") or not thread_id.isprintable()
    if unfit or not 0 < len(thread_id) <= MAX_THREAD_ID:
        raise Refusal(
            422,
            f'A thread id has 1 to {MAX_THREAD_ID} printable characters, none of them "/", '
            'and is not "." or "..".',
        )
    return prefix_of(caller) + thread_id


class AgentTarget(Target[RunRequest]):
    def __init__(
        self, served: Agent[Any] | Actors[Any], policy: Policy, admission: Admission
    ) -> None:
        if isinstance(served, Agent):
            served = Actors(served, on_full="reject", max_running=policy.limits.max_runs)
        self._actors, self.agent = served, served.agent
        self._direct = Cancellable()  # for when the app's lifespan does not open the actors
        self.policy, self.admission = policy, admission
        self.retries = Retries(self.agent.threads)
        self.name = self.agent.name
        self.structured = self.agent.output_type is not None
        self.input_schema = input_schema()
        self.output_schema = answer_schema(self.agent.output_type)
        self.configurable = ("thread_id", *sorted(policy.allow & {"state", "context"}))

    def opened(self) -> AbstractAsyncContextManager[object]:
        return nullcontext() if self._actors.is_open else self._actors

    def prepare(self, caller: Caller, input: Any, config: Configurable) -> RunRequest:
        return self.new_request(caller, read_input(input, self.policy), config)

    def new_request(
        self, caller: Caller, messages: list[Message] | None, config: Configurable
    ) -> RunRequest:
        thread_id = None if config.thread_id is None else str(config.thread_id)
        key = None if thread_id is None else key_of(caller, thread_id)
        request = RunRequest(thread_id, key, caller.context, messages)
        if config.state:
            self.policy.require("state", "state")
            request.state = self._checked_state(config.state)
        if config.context is not None:
            self.policy.require("context", "a context")
            request.context = config.context
        if "context" in self.policy.allow:
            try:
                checked_context(request.context, self.agent.runner.plans.plain.context_schemas)
            except ContextError:
                raise Refusal(422, "The context does not fit the agent's schema.") from None
        return request

    def _checked_state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        if not state.keys().isdisjoint(("messages", "append", "jump_to")):
            raise Refusal(422, "The state sets ordinary keys only. Send messages as the input.")
        schema = self.agent.runner.plans.plain.state_schema
        try:
            return {key: schema.load(key, value) for key, value in state.items()}
        except StateError:
            raise Refusal(422, "The state does not fit the agent's schema.") from None

    def line(self, request: RunRequest) -> Hashable:
        return request.key or object()

    async def run(self, request: RunRequest) -> RunResult[Any]:
        if request.key is None:
            return await self._run_alone(request)
        async with self.retries.resuming(request.key, request) as todo:
            return await self._run_on(request.key, todo)

    async def _run_alone(self, request: RunRequest) -> RunResult[Any]:
        spec = describe(
            new_messages(request.messages or ()), state=request.state, context=request.context
        )
        run = PreparedRun(self.agent.runner, spec)
        try:
            result: RunResult[Any] = await run.run()
            return result
        finally:
            request.repeatable = not run.has_replied

    async def _run_on(self, key: str, request: RunRequest) -> RunResult[Any]:
        messages, context, state = request.messages, request.context, request.state
        if self._actors.is_open:
            if messages is None:
                return await self._actors.resume(key, request.answers, context=context)
            return await self._actors.ask(key, messages, context=context, state=state)
        with self._direct.run_on(key):
            if messages is None:
                return await self.agent.resume(key, request.answers, context=context)
            return await self.agent.run(messages, thread_id=key, context=context, state=state)

    def events(
        self, request: RunRequest
    ) -> AbstractAsyncContextManager[EventStream[Any] | TurnEvents[Any]]:
        if request.key is None:
            assert request.messages is not None
            return self.agent.stream(request.messages, context=request.context, state=request.state)
        return self._events_on(request.key, request)

    @asynccontextmanager
    async def _events_on(
        self, key: str, request: RunRequest
    ) -> AsyncIterator[EventStream[Any] | TurnEvents[Any]]:
        async with self.retries.resuming(key, request) as todo:
            with nullcontext() if self._actors.is_open else self._direct.run_on(key):
                async with self._stream(key, todo) as events:
                    yield events

    def _stream(self, key: str, request: RunRequest) -> EventStream[Any] | TurnEvents[Any]:
        messages, context, state = request.messages, request.context, request.state
        if self._actors.is_open:
            if messages is None:
                return self._actors.stream_resume(key, request.answers, context=context)
            return self._actors.stream(key, messages, context=context, state=state)
        if messages is None:
            return self.agent.stream_resume(key, request.answers, context=context)
        return self.agent.stream(messages, thread_id=key, context=context, state=state)

    async def cancel(self, key: str) -> bool:
        """Stop a thread's run and those that wait behind it. Return whether there were any."""
        return await (self._actors if self._actors.is_open else self._direct).cancel(key)

    def offered(self, waiting: Iterable[Interrupt]) -> list[Interrupt]:
        return offered(waiting, self.policy)

    def answer(self, request: RunRequest, result: RunResult[Any]) -> Answer[Any]:
        return answer(result, request.thread_id, self.offered)

    async def invoke(self, request: RunRequest) -> Answer[Any]:
        return self.answer(request, await self.run(request))

    async def stream(
        self, request: RunRequest, give: Chunks, watch: Watcher | None = None
    ) -> Answer[Any]:
        transcript = Transcript(self.structured)
        async with self.events(request) as events:
            async for event in events:
                if watch is not None:
                    await watch(event)
                if text := transcript.add(event):
                    await give(chunk(text))
        end = self.answer(request, events.result)
        await give(last_chunk(transcript.rest(end), end))
        return end
