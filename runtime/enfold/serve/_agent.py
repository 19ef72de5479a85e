"""An agent as the target of the routes: whose thread is whose, and how a run is made."""

from __future__ import annotations

from collections.abc import AsyncIterator, Hashable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from hashlib import sha256
from typing import Any
from urllib.parse import quote

import anyio
from msgspec import Struct
from starlette.background import BackgroundTask

from .._api.requests import RunResult
from .._launch.event_stream import EventStream
from .._launch.runner import PreparedRun, describe, new_messages
from .._run.answers import checked_answers
from .._values.context import checked_context
from ..actors import Actors, TurnEvents
from ..errors import ContextError, ResumeError, StateError
from ..events import Interrupt
from ..messages import Message, SystemMessage
from ..threads import Thread
from ._admission import Admission
from ._approvals import check_decisions, offered
from ._client_tools import is_for_client
from ._errors import Refusal
from ._hosting import actors_for
from ._incoming import input_schema, read_input
from ._outgoing import Answer, Transcript, answer, answer_schema, chunk, last_chunk, message
from ._policy import Policy
from ._retries import Retries
from ._routing import Caller
from ._target import MAX_THREAD_ID, Chunks, Configurable, Target, Watcher


class RunRequest(Struct):
    """A checked request. With no `messages`, it resumes its thread with `answers`."""

    actors: Actors[Any]
    thread_id: str | None  # the caller's name for the thread
    key: str | None  # the store's
    context: Any
    messages: list[Message] | None = None
    state: Mapping[str, Any] | None = None
    answers: Mapping[str, Any] | None = None
    discard_pause: bool = False
    replaces: bool = False
    by: str | None = None  # who gives the answers
    idempotency_key: str | None = None
    turn: str | None = None  # the id of its receipt, once that is known
    repeatable: bool = True  # False once sending it again could run a tool a second time

    def as_resume(self) -> RunRequest:
        return RunRequest(self.actors, self.thread_id, self.key, self.context)

    def options(self) -> dict[str, Any]:
        options = {"context": self.context, "key": self.idempotency_key}
        if self.messages is None:
            return options | {"by": self.by}
        options |= {"state": self.state, "discard_pause": self.discard_pause}
        return options | {"replaces": self.replaces}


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
        self, actors: Actors[Any], policy: Policy, admission: Admission, *, has_approver: bool
    ) -> None:
        self._actors, self.agent, self.has_approver = actors, actors.agent, has_approver
        self.policy, self.admission = policy, admission
        self.followers = Admission(policy.limits.max_runs)  # the requests that only read a turn
        self.retries = Retries(self.agent.threads)
        self.name = self.agent.name
        self.structured = self.agent.output_type is not None
        self.input_schema = input_schema()
        self.output_schema = answer_schema(self.agent.output_type)
        self.configurable = ("thread_id", *sorted(policy.allow & {"state", "context"}))

    def opened(self) -> AbstractAsyncContextManager[object]:
        return nullcontext() if self._actors.is_open else self._actors

    def is_open(self) -> bool:
        return self._actors.is_open

    async def actors(self, caller: Caller) -> Actors[Any]:
        return await actors_for(caller, self._actors)

    async def prepare(
        self, caller: Caller, input: Any, config: Configurable, idempotency_key: str | None
    ) -> RunRequest:
        messages = read_input(input, self.policy)
        return await self.new_request(caller, messages, config, idempotency_key)

    async def new_request(
        self,
        caller: Caller,
        messages: list[Message] | None,
        config: Configurable,
        idempotency_key: str | None = None,
    ) -> RunRequest:
        thread_id = None if config.thread_id is None else str(config.thread_id)
        key = None if thread_id is None else key_of(caller, thread_id)
        if key is None and idempotency_key is not None:
            raise Refusal(422, "An Idempotency-Key is kept with a thread. Give a thread id.")
        if self.has_approver and prefix_of(caller).startswith("#"):
            raise Refusal(403, "The caller's id is too long for an approver to act in its name.")
        request = RunRequest(self._actors, thread_id, key, caller.context, messages)
        request.idempotency_key, request.by = idempotency_key, caller.identity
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
        if key is not None:
            request.actors = await self.actors(caller)
        return request

    def needs_approver(self, question: Interrupt) -> bool:
        return self.has_approver and not is_for_client(question)

    def take_answers(
        self,
        request: RunRequest,
        thread: Thread,
        answers: Mapping[str, Any],
        approver: str | None = None,
    ) -> None:
        """Put answers into the request, unless its sender may not give them or they do not fit."""
        waiting = self.offered(thread.interrupts)
        asked = {one.id: one for one in (*(old.question for old in thread.answers), *waiting)}
        for question in filter(None, map(asked.get, answers)):
            if self.needs_approver(question) != (approver is not None):
                who = "An approver" if approver is None else "The thread's owner"
                raise Refusal(403, f"{who} must answer that question.")
        check_decisions(answers, asked.values(), self.policy)
        # The run itself tells a repeated answer, which is harmless, from a changed one.
        settled = asked.keys() - {one.id for one in waiting}
        try:
            checked_answers({id: one for id, one in answers.items() if id not in settled}, waiting)
        except ResumeError as error:
            raise Refusal(422 if asked.keys() >= {*answers} else 409, str(error)[:1000]) from None
        request.answers, request.by = answers or None, approver or request.by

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

    def outlives_client(self, request: RunRequest) -> bool:
        return request.key is not None

    async def run(self, request: RunRequest) -> RunResult[Any]:
        if request.key is None:
            return await self._run_alone(request)
        async with self.retries.resuming(request.key, request) as todo:
            actors, options = todo.actors, todo.options()
            if todo.messages is None:
                return await actors.resume(request.key, todo.answers, detach=True, **options)
            return await actors.ask(request.key, todo.messages, detach=True, **options)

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

    async def tell(self, request: RunRequest) -> str:
        """Store the request's message or answers, and return the id of the receipt."""
        assert request.key is not None
        if request.actors.context_factory is not None and "context" not in self.policy.allow:
            request.context = None  # The factory's context does not end with this request.
        if request.messages is not None:
            receipt = await request.actors.tell(request.key, request.messages, **request.options())
            request.turn = receipt.id
        else:
            async with self.turn_events(request):
                pass
        assert request.turn is not None
        return request.turn

    def events(
        self, request: RunRequest
    ) -> AbstractAsyncContextManager[EventStream[Any] | TurnEvents[Any]]:
        if request.key is None:
            assert request.messages is not None
            return self.agent.stream(request.messages, context=request.context, state=request.state)
        return self.turn_events(request)

    @asynccontextmanager
    async def turn_events(self, request: RunRequest) -> AsyncIterator[TurnEvents[Any]]:
        key = request.key
        assert key is not None
        async with self.retries.resuming(key, request) as todo:
            actors, options = todo.actors, todo.options()
            if todo.messages is None:
                events = actors.stream_resume(key, todo.answers, detach=True, **options)
            else:
                events = actors.stream(key, todo.messages, detach=True, **options)
            async with events:
                request.turn = events.turn
                yield events

    def afterwards(self, request: RunRequest) -> BackgroundTask | None:
        if request.key is None or request.context is None:
            return None
        return BackgroundTask(self._keep_context_open, request, request.key)

    async def _keep_context_open(self, request: RunRequest, key: str) -> None:
        """The dependency that made the context closes it as the request ends, so that waits."""
        with suppress(Exception):  # Whoever reads the turn's outcome hears of its failure.
            while request.turn is not None:
                with anyio.move_on_after(1):
                    await request.actors.result(request.turn)
                    return
                # Behind a pause, the message may wait for days.
                first = await self.agent.threads.list(prefix=key, limit=1)
                if any((one.id, one.status, one.leased) == (key, "paused", False) for one in first):
                    return

    def shown(self, messages: Iterable[Message]) -> list[dict[str, Any]]:
        shows_all = "system_messages" in self.policy.allow
        return [
            message(one) | {"created_at": one.created_at}
            for one in messages
            if shows_all or not isinstance(one, SystemMessage)
        ]

    def offered(self, waiting: Iterable[Interrupt]) -> list[Interrupt]:
        return offered(waiting, self.policy)

    def answer(self, thread_id: str | None, result: RunResult[Any]) -> Answer[Any]:
        return answer(result, thread_id, self.offered)

    async def invoke(self, request: RunRequest) -> Answer[Any]:
        return self.answer(request.thread_id, await self.run(request))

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
        end = self.answer(request.thread_id, events.result)
        await give(last_chunk(transcript.rest(end), end))
        return end
