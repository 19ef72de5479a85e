"""`Agent`: a model, its tools and its middleware, ready for any number of runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypedDict, Unpack, overload

import anyio
from typing_extensions import TypeVar

from ._api.hook_checks import as_middleware
from ._api.middleware import Middleware
from ._api.requests import OutputT, RunResult
from ._api.scope import SCOPED
from ._api.tool import Tool, Toolset
from ._launch.event_stream import EventStream
from ._launch.explain import explain
from ._launch.runner import Runner, describe, new_messages
from ._run.tools import as_tool
from ._values.input import Input
from ._values.state import State
from .messages import Message
from .models import Model, resolve_model
from .stores import MemoryStore, Store

if TYPE_CHECKING:
    from .batch import Batch, BatchOptions
    from .batch._items import DataFrame, Inputs
    from .threads import Threads

__all__ = ["Agent"]

T = TypeVar("T")
C = TypeVar("C")
ContextT = TypeVar("ContextT", default=Any)


class _Settings(TypedDict, total=False):
    tools: Iterable[Tool | Toolset | Callable[..., Any]]
    middleware: Iterable[Middleware]
    system_prompt: str | None
    store: Store | None
    max_steps: int
    max_corrections: int
    max_parallel_tools: int
    state_schema: type | None
    name: str


class _Changes(_Settings, total=False):
    model: Model | str


class RunOptions(TypedDict, Generic[ContextT], total=False):
    thread_id: str | None
    context: ContextT | Mapping[str, Any] | None
    state: Mapping[str, Any] | None
    middleware: Iterable[Middleware]
    discard_pause: bool


class Agent(Generic[OutputT, ContextT]):
    """A model with its tools and middleware. It is immutable, and serves many runs at once.

    `async with agent` keeps connections, the store and lifespans open; a run outside the block
    opens its own. In `Agent[Output, Context]`, `output_type` sets the first type and
    `context_schema` the second.

    Args:
        model: A `Model`, or a name such as "openai:gpt-5.5" or "local".
        tools: Functions, `Tool`s and `Toolset`s that the model may call.
        middleware: The first in the list is the outermost.
        system_prompt: Sent with each call, and not stored.
        output_type: The type of `result.output`, or a JSON Schema. By default, text.
        store: Where threads are kept. By default, a new `MemoryStore`.
        max_steps: The most rounds in a run. Past it, the run raises `StepLimitError`.
        max_corrections: How often in a row the model is told that a call or an answer is invalid.
        max_parallel_tools: The most calls of one reply that run at once.
        state_schema: A class that gives state keys their types, defaults and reducers.
        context_schema: What each run's `context` must be. A dict is turned into an instance.
        name: For logs, traces and `as_tool`. Actors deliver mail by it.
    """

    model: Model
    tools: tuple[Tool | Toolset, ...]
    middleware: tuple[Middleware, ...]
    system_prompt: str | None
    output_type: Any
    store: Store
    max_steps: int
    max_corrections: int
    max_parallel_tools: int
    state_schema: type | None
    context_schema: type | None
    name: str
    runner: Runner  # for enfold's own hosts, such as actors and batches

    @overload
    def __init__(
        self: Agent[str, Any],
        model: Model | str,
        *,
        output_type: None = None,
        context_schema: None = None,
        **more: Unpack[_Settings],
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[str, C],
        model: Model | str,
        *,
        output_type: None = None,
        context_schema: type[C],
        **more: Unpack[_Settings],
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[T, Any],
        model: Model | str,
        *,
        output_type: type[T],
        context_schema: None = None,
        **more: Unpack[_Settings],
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[T, C],
        model: Model | str,
        *,
        output_type: type[T],
        context_schema: type[C],
        **more: Unpack[_Settings],
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[Any, Any],
        model: Model | str,
        *,
        output_type: Any,
        context_schema: None = None,
        **more: Unpack[_Settings],
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[Any, C],
        model: Model | str,
        *,
        output_type: Any,
        context_schema: type[C],
        **more: Unpack[_Settings],
    ) -> None: ...
    def __init__(
        self,
        model: Model | str,
        *,
        tools: Iterable[Tool | Toolset | Callable[..., Any]] = (),
        middleware: Iterable[Middleware] = (),
        system_prompt: str | None = None,
        output_type: Any = None,
        store: Store | None = None,
        max_steps: int = 100,
        max_corrections: int = 3,
        max_parallel_tools: int = 16,
        state_schema: type | None = None,
        context_schema: type | None = None,
        name: str = "agent",
    ) -> None:
        if max_steps < 1 or max_parallel_tools < 1 or max_corrections < 0:
            raise ValueError("max_steps and max_parallel_tools start at 1, max_corrections at 0.")
        if not isinstance(system_prompt, str | None):
            raise TypeError("system_prompt is a string. To compute one, use @dynamic_prompt.")
        if not isinstance(store, Store | None):
            raise TypeError(
                f"store is a Store, as SQLiteStore(path) is, not {type(store).__name__}."
            )
        output_type = None if output_type is str else output_type
        vars(self).update(
            model=resolve_model(model),
            tools=tuple(item if isinstance(item, Toolset) else as_tool(item) for item in tools),
            middleware=as_middleware(middleware),
            system_prompt=system_prompt,
            output_type=output_type,
            store=MemoryStore() if store is None else store,
            max_steps=max_steps,
            max_corrections=max_corrections,
            max_parallel_tools=max_parallel_tools,
            state_schema=state_schema,
            context_schema=context_schema,
            name=name,
        )
        vars(self)["runner"] = Runner(self.middleware, self)

    if not TYPE_CHECKING:

        def __setattr__(self, name, value):
            raise AttributeError(f"An agent is immutable. Use agent.replace({name}=...).")

    def __repr__(self) -> str:
        return f"<Agent {self.name} on {self.model.id}>"

    def _settings(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name[0] != "_" and name != "runner"
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Agent, **self._settings()), ()

    @overload
    def replace(self, **changes: Unpack[_Changes]) -> Agent[OutputT, ContextT]: ...
    @overload
    def replace(
        self,
        *,
        output_type: Any = ...,
        context_schema: type | None = ...,
        **changes: Unpack[_Changes],
    ) -> Agent[Any]: ...
    def replace(self, **changes: Any) -> Agent[Any]:
        """A copy with some settings changed. It shares the store and what is open."""
        other: Agent[Any] = Agent(**self._settings() | changes)
        other.runner.sessions = self.runner.sessions
        return other

    def with_middleware(self, *middleware: Middleware) -> Agent[OutputT, ContextT]:
        """A copy with more middleware, inside those that it has."""
        return self.replace(middleware=self.middleware + middleware)

    def explain(self) -> str:
        """Which hooks run in which order, with those of the current scope."""
        plan = self.runner.plans.get(SCOPED.get())
        tools = ", ".join([*plan.tools, *(f"those of {one.name}" for one in plan.toolsets)])
        return f"{self.name} on {self.model.id}\ntools: {tools or 'none'}\n{explain(plan)}".strip()

    async def __aenter__(self) -> Self:
        await self.runner.sessions.enter(self.runner.plans.get(SCOPED.get()), self.store)
        return self

    async def __aexit__(self, *exc_info: Any) -> None:
        await self.runner.sessions.exit(*exc_info)

    async def run(
        self,
        input: Input,
        *,
        thread_id: str | None = None,
        context: ContextT | Mapping[str, Any] | None = None,
        state: Mapping[str, Any] | None = None,
        middleware: Iterable[Middleware] = (),
        discard_pause: bool = False,
    ) -> RunResult[OutputT]:
        """Run until the model has answered, or a hook or tool pauses.

        Args:
            thread_id: Continue this thread, and record the run in the store.
            context: Any object, for hooks and tools. It is never stored.
            state: State keys to set first.
            middleware: More of them, inside the agent's own, for this run only.
            discard_pause: Drop the questions that the thread is waiting on.
        """
        __tracebackhide__ = True
        messages = new_messages(input)
        spec = describe(messages, thread_id, state, discard_pause, None, context, middleware)
        return await self.runner.run(spec)

    async def resume(
        self,
        thread_id: str,
        answers: Mapping[str, Any] | None = None,
        *,
        by: str | None = None,
        context: ContextT | Mapping[str, Any] | None = None,
        middleware: Iterable[Middleware] = (),
    ) -> RunResult[OutputT]:
        """Go on after a pause, with answers by interrupt id; or after a crash, error or cancel.

        The context and per-call middleware were not stored, so pass them again: a run that had
        controls is not resumed without them. `by` records who answers. On a finished thread this
        returns the last result.

        To repeat an answer gives that turn's result, even after later turns, and runs nothing
        twice. It goes on with a run that crashed or failed, but not with one that was cancelled.

        Raises:
            ResumeError: A control is missing; or an answer has an unknown id, does not fit, comes
                too late or differs from an earlier one. None of the call's answers is then used.
        """
        __tracebackhide__ = True
        spec = describe(
            thread_id=thread_id, answers=answers, context=context, middleware=middleware, by=by
        )
        return await self.runner.run(spec)

    def stream(
        self,
        input: Input,
        *,
        thread_id: str | None = None,
        context: ContextT | Mapping[str, Any] | None = None,
        state: Mapping[str, Any] | None = None,
        middleware: Iterable[Middleware] = (),
        discard_pause: bool = False,
    ) -> EventStream[OutputT]:
        """Like `run`, but gives events: `async with agent.stream(...) as events`."""
        messages = new_messages(input)
        spec = describe(messages, thread_id, state, discard_pause, None, context, middleware)
        return self.runner.stream(spec)

    def stream_resume(
        self,
        thread_id: str,
        answers: Mapping[str, Any] | None = None,
        *,
        by: str | None = None,
        context: ContextT | Mapping[str, Any] | None = None,
        middleware: Iterable[Middleware] = (),
    ) -> EventStream[OutputT]:
        """Like `resume`, but gives events."""
        spec = describe(
            thread_id=thread_id, answers=answers, context=context, middleware=middleware, by=by
        )
        return self.runner.stream(spec)

    def run_sync(
        self, input: Input, *, backend: str = "asyncio", **options: Unpack[RunOptions[ContextT]]
    ) -> RunResult[OutputT]:
        """Like `run`, on an event loop of its own. It is for scripts."""
        try:
            anyio.lowlevel.current_token()
        except anyio.NoEventLoopError:
            return anyio.run(partial(self.run, input, **options), backend=backend)
        raise RuntimeError("An event loop is running here. Use `await agent.run(...)`.")

    def batch(self, inputs: Inputs | DataFrame, **options: Unpack[BatchOptions]) -> Batch[OutputT]:
        """Run many inputs at once: `async with agent.batch(inputs, concurrency=100) as items`."""
        if self.model.batched:  # A provider's batch holds only the calls that wait together.
            options.setdefault("concurrency", 10_000)
        from .batch._start import start_batch

        return start_batch(self, inputs, options)

    def as_tool(
        self,
        *,
        name: str | None = None,
        description: str | None = None,
        max_depth: int = 3,
        inherit: bool = True,
    ) -> Tool:
        """A tool that hands a task to this agent, as a child of the calling run.

        The calling run's controls and observers cover the child, unless `inherit` is False.
        """
        from ._launch.subagent import agent_tool

        return agent_tool(self, name, description, max_depth, inherit)

    @property
    def threads(self) -> Threads:
        """The store's threads, to list, fork, prune and delete."""
        from .threads import Threads

        return Threads(self.store)

    async def history(self, thread_id: str) -> list[Message]:
        """The thread's messages; none if there is no such thread."""
        thread = await self.threads.get(thread_id)
        return thread.messages if thread else []

    async def state(self, thread_id: str) -> Mapping[str, Any]:
        """The thread's state, with the declared types and defaults."""
        thread = await self.threads.get(thread_id)
        schema = self.runner.plans.plain.state_schema
        stored = {key: schema.load(key, v) for key, v in thread.state.items()} if thread else {}
        defaults = {key: make() for key, make in schema.defaults.items()}
        return State(defaults | stored, messages=thread.messages if thread else [])
