"""Middleware, and the hooks that they are made of."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from msgspec import Struct

from .._support.introspection import locate
from .._values.swapping import swapped
from ..events import Delta
from ..messages import AssistantMessage, Message, ToolMessage
from .driver import as_handler
from .requests import AgentRequest, ModelRequest, RunResult, ToolRequest

if TYPE_CHECKING:
    from .model import Model
    from .run import AgentSettings, Run
    from .tool import Tool

Update = Mapping[str, Any] | None
"""What a node hook returns: state keys to set, or None."""
AgentFlow = AsyncGenerator[AgentRequest | RunResult[Any], RunResult[Any]]
"""The return type of a `wrap_agent` hook that is a generator."""
ModelFlow = AsyncGenerator[ModelRequest | AssistantMessage, AssistantMessage]
"""The return type of a `wrap_model_*` hook that is a generator."""
ToolFlow = AsyncGenerator[ToolRequest | ToolMessage, ToolMessage]
"""The return type of a `wrap_tool_*` hook that is a generator."""
AgentHandler = Callable[[AgentRequest], Awaitable[RunResult[Any]]]
"""The next layer, for a `wrap_agent` hook that takes `(request, handler)`."""
ModelHandler = Callable[[ModelRequest], Awaitable[AssistantMessage]]
"""The next layer, for a `wrap_model_*` hook that takes `(request, handler)`."""
ToolHandler = Callable[[ToolRequest], Awaitable[ToolMessage]]
"""The next layer, for a `wrap_tool_*` hook that takes `(request, handler)`."""

NODE_HOOKS = ("before_agent", "before_model", "after_model", "after_agent")
WRAP_HOOKS: dict[str, tuple[type, type]] = {  # the request and the response of each
    "wrap_agent": (AgentRequest, RunResult),
    "wrap_model_call": (ModelRequest, AssistantMessage),
    "wrap_model_attempt": (ModelRequest, AssistantMessage),
    "wrap_tool_call": (ToolRequest, ToolMessage),
    "wrap_tool_attempt": (ToolRequest, ToolMessage),
}
HOOKS = (*NODE_HOOKS, *WRAP_HOOKS, "transform_input", "transform_stream", "lifespan")


class _AnyOf:
    """A flag that is true if one of some others is, until a class or an instance sets it."""

    def __init__(self, *others: str) -> None:
        self._others = others

    def __get__(self, instance: object, owner: type) -> bool:
        return any(getattr(owner if instance is None else instance, one) for one in self._others)


class Middleware:
    """Subclass this and define the hooks that you need.

    One instance serves any number of concurrent runs, so keep what belongs to a run in its
    state, in `run.locals` or in a generator's own variables.

    Each hook is a method, with the name and the arguments of the decorator for it, such as
    `wrap_model_call`; `lifespan` is an async generator that yields once. If the name of another
    method looks like a misspelt hook, start it with an underscore.
    """

    tools: Sequence[Tool | Callable[..., Any]] = ()
    """Tools that come with this middleware."""

    state_schema: type | None = None
    """A class whose fields declare state keys, with their types, defaults and reducers."""

    context_schema: type | None = None
    """What each run's `context` must be."""

    guard: bool = False
    """Whether the hooks remove content that must never reach the stream or the store."""

    approves: bool = False
    """Whether it decides if tool calls may run, as an approval or a permission does."""

    control: bool = cast(bool, _AnyOf("guard", "approves"))
    """Whether it restricts a run, as a guard, an approval or a limit does. A run that had it
    cannot be resumed without it, and it cannot be sampled or switched off from the environment."""

    inherit: bool = cast(bool, _AnyOf("control"))
    """Whether it also covers the runs that start inside this one, such as those of subagents."""

    redactor: Redactor | None = None
    """For a guard that gives tools hidden values: what keeps those out of stored pauses."""

    models: Sequence[Model] = ()
    """The models that the hooks call, so that middleware bound to those get their `lifespan`."""

    volatile_text: Sequence[str] = ()
    """Regular expressions for text that it makes up anew in each run and shows the model, such as
    a random id. A `Cassette` does not compare such text."""

    if TYPE_CHECKING:  # loose on purpose: either form of a hook must pass as an override
        before_agent: Callable[..., Update | Awaitable[Update]]
        before_model: Callable[..., Update | Awaitable[Update]]
        after_model: Callable[..., Update | Awaitable[Update]]
        after_agent: Callable[..., Update | Awaitable[Update]]
        wrap_agent: Callable[..., AgentFlow | Awaitable[RunResult[Any]]]
        wrap_model_call: Callable[..., ModelFlow | Awaitable[AssistantMessage]]
        wrap_model_attempt: Callable[..., ModelFlow | Awaitable[AssistantMessage]]
        wrap_tool_call: Callable[..., ToolFlow | Awaitable[ToolMessage]]
        wrap_tool_attempt: Callable[..., ToolFlow | Awaitable[ToolMessage]]
        transform_input: Callable[
            ..., Sequence[Message] | Awaitable[Sequence[Message] | None] | None
        ]
        transform_stream: Callable[..., AsyncIterator[Delta]]
        lifespan: Callable[..., AsyncIterator[Any]]

    @property
    def name(self) -> str:
        """What errors, logs and `agent.explain()` call this middleware."""
        return str(vars(self).get("name") or type(self).__name__)

    @name.setter
    def name(self, name: str) -> None:
        vars(self)["name"] = name

    def uses(self, hook: str) -> bool:
        """Return False for a hook that this instance's options make idle, and it is left out."""
        return True

    def hooks(self) -> list[Hook]:
        """The hooks to run. Override it to pass on those of another middleware."""
        return [
            Hook(self, name, function)
            for name in HOOKS
            if (function := getattr(self, name, None)) is not None and self.uses(name)
        ]

    def instrument(self, hook: Hook) -> Hook:
        """See, and perhaps replace, each hook of the other middleware when chains are built."""
        return hook

    def check_tools(self, tools: Mapping[str, Tool]) -> None:
        """See all of the agent's tools once they are known. Raise to refuse them.

        A middleware that is inherited sees the tools of the subagents here too.
        """

    def check_agent(self, agent: AgentSettings) -> None:
        """See the agent, with its store and model, as it is built. Raise to refuse it."""

    def specialists(self, agent: AgentSettings) -> Sequence[AgentSettings]:
        """The agents that may take over the runs of `agent`, by a jump to "agent:NAME"."""
        return ()

    def reviews(self, tool_name: str) -> bool:
        """If it `approves`: whether it decides on calls to that tool. No cache may skip it."""
        return self.approves

    def divided(self, parts: int) -> Middleware:
        """The copy for one of `parts` processes. A limit returns one with its share."""
        return self


class Hook(Struct, frozen=True):
    """One hook of one middleware. `name` is its kind, such as "wrap_model_call"."""

    owner: Middleware
    name: str
    function: Callable[..., Any]

    @property
    def label(self) -> str:
        return f"{self.owner.name}.{self.name}"

    @property
    def types(self) -> tuple[type, type]:
        """Of a wrap hook: the classes of its request and of its response."""
        return WRAP_HOOKS[self.name]

    def __str__(self) -> str:
        return f"{self.label} ({locate(self.function)})"

    def replace(self, function: Callable[..., Any]) -> Hook:
        """The same hook with another body. A wrap hook may change its form."""
        return Hook(self.owner, self.name, function)

    def as_handler(self) -> Callable[[Any, Callable[[Any], Awaitable[Any]]], Awaitable[Any]]:
        """A wrap hook of either form, as `async def hook(request, handler)`."""
        return as_handler(self)


class Redactor(ABC):
    """Set as the `redactor` of a guard that gives tools values which the store must not have.

    A pause stores a question, a hash of its key and then an answer, and the hooks and the tool
    inside the guard can put such a value into any of them. By default, questions and answers are
    stored with placeholders. Override `store_answer` and `read_answer` to encrypt answers instead.

    `HumanInTheLoop` shows a reviewer the placeholders, and reads them in an edit.

    ```python
    class PinRedactor(Redactor):
        def values(self, run):
            return {"[PIN]": run.context["pin"]}

        def store_key(self, key, run):
            return hmac.digest(SECRET, key.encode(), "sha256").hex()
    ```
    """

    @abstractmethod
    def values(self, run: Run) -> Mapping[str, str]:
        """The hidden values, by the placeholder that stands for each.

        Outside a tool call, those that the run has hidden in its input are enough.
        """

    @abstractmethod
    def store_key(self, key: str, run: Run) -> str:
        """A keyed hash of `key`, such as an HMAC, that is the same in every process.

        A plain hash would not do: for a short value, it is reversed by trying every candidate.
        """

    async def store_question(self, data: Any, run: Run) -> Any:
        """What to store of the payload, or the error, with which a tool call pauses."""
        return swapped(data, {value: name for name, value in self.values(run).items()})

    async def store_answer(self, answer: Any, run: Run) -> Any:
        """What to store of an answer. `read_answer` must undo it."""
        return swapped(answer, {value: name for name, value in self.values(run).items()})

    def read_answer(self, stored: Any, run: Run) -> Any:
        """The answer that the hook or the tool gets, from what `store_answer` returned."""
        return swapped(stored, self.values(run))

    @staticmethod
    def swap(data: Any, texts: Mapping[str, str]) -> Any:
        """JSON data with each key of `texts` replaced by its value, the longest first."""
        return swapped(data, texts)
