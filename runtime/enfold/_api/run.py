"""`Run`: what hooks and tools know of the run that they are in, and what they can do to it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Generic, Protocol

from typing_extensions import TypeVar

from .._support.connections import C
from .._values.state import State
from ..events import Interrupt
from ..messages import AssistantMessage, ToolCall, Usage
from ..stores import Store

if TYPE_CHECKING:
    from ..threads import Threads
    from .middleware import Hook, Middleware
    from .model import Model
    from .requests import ModelRequest
    from .tool import Tool, Toolset

ContextT_co = TypeVar("ContextT_co", covariant=True, default=Any)

CURRENT: ContextVar[Run | None] = ContextVar("enfold.run", default=None)
CALLER: ContextVar[str | None] = ContextVar("enfold.caller", default=None)


def current_run() -> Run | None:
    """The run that this code is inside, if any."""
    run = CURRENT.get()
    return None if run is None or run.ended else run


class AgentSettings(Protocol):
    """An `Agent`, as its hooks and tools see it."""

    @property
    def name(self) -> str: ...
    @property
    def model(self) -> Model: ...
    @property
    def tools(self) -> Sequence[Tool | Toolset]: ...
    @property
    def middleware(self) -> Sequence[Middleware]: ...
    @property
    def system_prompt(self) -> str | None: ...
    @property
    def output_type(self) -> Any: ...
    @property
    def store(self) -> Store: ...
    @property
    def max_steps(self) -> int: ...
    @property
    def max_corrections(self) -> int: ...
    @property
    def max_parallel_tools(self) -> int: ...
    @property
    def state_schema(self) -> type | None: ...
    @property
    def context_schema(self) -> type | None: ...
    @property
    def threads(self) -> Threads: ...


class Run(Generic[ContextT_co]):  # not an ABC, whose isinstance check is slow
    """One run of an agent. Each tool call has its own `Run`, a view of the same run.

    `Run[Customer]` says that its `context` is a `Customer`.
    """

    cacheable: bool = True
    """In a tool call, set this to False if no cache may keep the result."""

    def __repr__(self) -> str:
        return f"<Run {self.id}>"

    @property
    @abstractmethod
    def id(self) -> str:
        """Unique to the run, and the same after a pause or a crash."""

    @property
    @abstractmethod
    def thread_id(self) -> str | None:
        """The thread that the run is on, if any. A subagent has its parent's."""

    @property
    @abstractmethod
    def agent(self) -> AgentSettings | None:
        """None around a wrapped function, or a `model.ask` outside any run."""

    @property
    @abstractmethod
    def context(self) -> ContextT_co:
        """What the caller passed as `context`. It is never stored."""

    @property
    @abstractmethod
    def caller(self) -> str | None:
        """Behind routes that have an `identity`, who sent the request."""

    @property
    @abstractmethod
    def state(self) -> State:
        """A read-only snapshot, with the history under "messages"."""

    @property
    @abstractmethod
    def tools(self) -> Mapping[str, Tool]:
        """The agent's tools, with those of its middleware and toolsets, by name."""

    @property
    @abstractmethod
    def middleware(self) -> Sequence[Middleware]:
        """All of this run's middleware: scoped, inherited, the agent's and per-call."""

    @property
    @abstractmethod
    def inherited(self) -> Sequence[Middleware]:
        """The middleware that came down from the parent run, with those that they wrap."""

    @property
    @abstractmethod
    def hooks(self) -> Mapping[str, Sequence[Hook]]:
        """This run's hooks of each kind, in the order in which they run."""

    @property
    @abstractmethod
    def usage(self) -> Usage:
        """Tokens so far, with those of side calls and nested runs."""

    @property
    @abstractmethod
    def step(self) -> int:
        """The round that the run is in, from 1. It is 0 before the first."""

    @property
    @abstractmethod
    def parent(self) -> Run | None:
        """The run that this one was started inside."""

    @property
    def depth(self) -> int:
        """How many runs this one is inside."""
        return 0 if self.parent is None else self.parent.depth + 1

    @property
    @abstractmethod
    def ended(self) -> bool:
        """Whether the run has returned or raised. A task that it started may outlive it."""

    @property
    @abstractmethod
    def streaming(self) -> bool:
        """Whether anyone is reading the run's events."""

    @property
    @abstractmethod
    def streamed_tokens(self) -> int:
        """An estimate of what models have streamed to this run, to count a reply that is cut."""

    @property
    @abstractmethod
    def answered(self) -> Sequence[Interrupt]:
        """In a resumed tool call, its hooks' questions whose answers no hook has read yet."""

    @property
    @abstractmethod
    def tool_call(self) -> ToolCall | None:
        """In a tool or a tool hook, the call as the model made it."""

    @property
    @abstractmethod
    def idempotency_key(self) -> str:
        """Unique to a tool call, and the same across its retries, pauses and crashes."""

    @property
    @abstractmethod
    def locals(self) -> dict[Any, Any]:
        """Scratch space, lost at a pause. A middleware keys its part by `self` or its id."""

    @property
    @abstractmethod
    def result_notes(self) -> dict[Any, str]:
        """In a tool call, texts that go before its result, whichever hook makes that result.

        A middleware keys its note by `self`. The notes are added last, so no guard sees them.
        """

    @abstractmethod
    def update(self, changes: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Change the state. A node hook does the same by returning a dict.

        Three keys are special:

        - `append`: messages to add to the history.
        - `messages`: the new history. A list that drops the newest message is refused, unless it is
          empty or rewrites the history role for role. While the history is one message, only a
          guard may replace its text; others may extend it.
        - `jump_to`: "model" starts a new round, "tools" runs the pending calls, "end" goes to
          `after_agent`, and "agent:NAME" hands the run over. Calls that a jump leaves behind get
          the result "This call was not run."

        A tool call sees its own changes at once. The rest of the run sees them when all calls of
        the reply are done, merged in call order. Around a `run_alone` call, where calls take turns,
        each also sees the changes of those before it.

        A tool call that raises keeps none of its changes. When a model call fails, the keys that
        its hooks set are stored, unless a hook also changed the history or set a jump, or a guard
        in `after_model` has yet to see them.
        """

    @abstractmethod
    def keep(self, changes: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Set state keys so that nothing undoes them. Use it to count what was spent.

        Unlike those of `update`, the values take effect at once, even in a tool call, and are
        stored even if the run then pauses, fails or is cancelled. No guard sees them first.
        """

    @abstractmethod
    async def emit(self, data: Any) -> None:
        """Send a `Progress` event, if the run is streamed."""

    @abstractmethod
    def interrupt(
        self,
        payload: Any = None,
        *,
        key: str | None = None,
        answer_type: Any = None,
        validate: Callable[[Any], object] | None = None,
        expires_in: float | timedelta | None = None,
        default: Any = None,
    ) -> Any:
        """Pause the run with a question; once it is resumed, return the answer.

        The hook or tool call then runs again from its start. A wrap hook that pauses after its
        inner call gets `MiddlewareError`.

        Args:
            payload: The question, for whoever answers.
            key: Tells a function's questions apart, in place of their order. Those of different
                wrap hooks also differ by the function's name, so a renamed hook asks again.
            answer_type: A type or a JSON Schema that the answer must fit.
            validate: If it raises `ValueError` for an answer, the run pauses again with that as the
                interrupt's `error`.
            expires_in: Seconds after the first asking when the question takes no more answers.
            default: What is returned once it has expired.
        """

    @abstractmethod
    def forward(self, interrupts: Sequence[Interrupt]) -> dict[str, Any]:
        """Pause with another run's questions, then return the answers given, by their ids.

        A question that has expired has no answer among them.
        """

    @abstractmethod
    def connection(self, key: Hashable, make: Callable[[], C]) -> C:
        """A shared pool, made on first use and closed with the open agent, or else the run."""

    @abstractmethod
    def resource(self, middleware: Middleware) -> Any:
        """What that middleware's `lifespan` yielded."""

    # What models and requests need of the run, which is in a layer above them.

    @abstractmethod
    def _is_on_this_loop(self) -> bool:
        """False in a sync tool's thread, which may run an event loop of its own."""

    @abstractmethod
    def _attempt(self, request: ModelRequest) -> Awaitable[AssistantMessage]:
        """Send a request through the run's `wrap_model_attempt` hooks to its model."""

    def _is_stored_in_parent(self) -> bool:
        """Whether it is a subagent that would go on, under the same id, after a restart."""
        return False

    def _tool_answers(self) -> list[tuple[Interrupt, Any]]:
        """In a resumed tool call, the questions that its function paused on, with their answers."""
        return []

    @abstractmethod
    def _model_named(self, name: str) -> Model:
        """The model that a name such as "openai:gpt-5.5" stands for."""

    @abstractmethod
    def _as_tool(self, item: Any) -> Tool:
        """A function, or a LangChain tool, as a `Tool`."""
