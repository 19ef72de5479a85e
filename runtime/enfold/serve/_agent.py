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
from ..actors import Actors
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
        return self.job(caller, read_input(input, self.policy), config)

    def job(
        self, caller: Caller, messages: list[Message] | None, config: Configurable
    ) -> RunRequest:
        thread_id = None if config.thread_id is None else str(config.thread_id)
        key = None if thread_id is None else key_of(caller, thread_id)
        job = RunRequest(thread_id, key, caller.context, messages)
        if config.state:
            self.policy.require("state", "state")
            job.state = self._checked_state(config.state)
        if config.context is not None:
            self.policy.require("context", "a context")
            job.context = config.context
        if "context" in self.policy.allow:
            try:
                checked_context(job.context, self.agent.runner.plans.plain.context_schemas)
            except ContextError:
                raise Refusal(422, "The context does not fit the agent's schema.") from None
        return job

    def _checked_state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        if not state.keys().isdisjoint(("messages", "append", "jump_to")):
            raise Refusal(422, "The state sets ordinary keys only. Send messages as the input.")
        schema = self.agent.runner.plans.plain.state_schema
        try:
            return {key: schema.load(key, value) for key, value in state.items()}
        except StateError:
            raise Refusal(422, "The state does not fit the agent's schema.") from None

    def line(self, job: RunRequest) -> Hashable:
        return job.key or object()

    async def run(self, job: RunRequest) -> RunResult[Any]:
        if job.key is None:
            return await self._run_alone(job)
        async with self.retries.resuming(job.key, job) as todo:
            return await self._run_on(job.key, todo)

    async def _run_alone(self, job: RunRequest) -> RunResult[Any]:
        spec = describe(new_messages(job.messages or ()), state=job.state, context=job.context)
        run = PreparedRun(self.agent.runner, spec)
        try:
            result: RunResult[Any] = await run.run()
            return result
        finally:
            job.repeatable = not run.has_replied

    async def _run_on(self, key: str, job: RunRequest) -> RunResult[Any]:
        messages, context, state = job.messages, job.context, job.state
        if self._actors.is_open:
            if messages is None:
                return await self._actors.resume(key, job.answers, context=context)
            return await self._actors.ask(key, messages, context=context, state=state)
        with self._direct.run_on(key):
            if messages is None:
                return await self.agent.resume(key, job.answers, context=context)
            return await self.agent.run(messages, thread_id=key, context=context, state=state)

    def events(self, job: RunRequest) -> AbstractAsyncContextManager[EventStream[Any]]:
        if job.key is None:
            assert job.messages is not None
            return self.agent.stream(job.messages, context=job.context, state=job.state)
        return self._events_on(job.key, job)

    @asynccontextmanager
    async def _events_on(self, key: str, job: RunRequest) -> AsyncIterator[EventStream[Any]]:
        async with self.retries.resuming(key, job) as todo:
            with nullcontext() if self._actors.is_open else self._direct.run_on(key):
                async with self._stream(key, todo) as events:
                    yield events

    def _stream(self, key: str, job: RunRequest) -> EventStream[Any]:
        messages, context, state = job.messages, job.context, job.state
        if self._actors.is_open:
            if messages is None:
                return self._actors.stream_resume(key, job.answers, context=context)
            return self._actors.stream(key, messages, context=context, state=state)
        if messages is None:
            return self.agent.stream_resume(key, job.answers, context=context)
        return self.agent.stream(messages, thread_id=key, context=context, state=state)

    async def cancel(self, key: str) -> bool:
        """Stop a thread's run and those that wait behind it. Return whether there were any."""
        return await (self._actors if self._actors.is_open else self._direct).cancel(key)

    def offered(self, waiting: Iterable[Interrupt]) -> list[Interrupt]:
        return offered(waiting, self.policy)

    def answer(self, job: RunRequest, result: RunResult[Any]) -> Answer[Any]:
        return answer(result, job.thread_id, self.offered)

    async def invoke(self, job: RunRequest) -> Answer[Any]:
        return self.answer(job, await self.run(job))

    async def stream(
        self, job: RunRequest, give: Chunks, watch: Watcher | None = None
    ) -> Answer[Any]:
        transcript = Transcript(self.structured)
        async with self.events(job) as events:
            async for event in events:
                if watch is not None:
                    await watch(event)
                if text := transcript.add(event):
                    await give(chunk(text))
        end = self.answer(job, events.result)
        await give(last_chunk(transcript.rest(end), end))
        return end
