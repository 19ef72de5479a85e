"""Middleware of one hook, made from a function."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial, wraps
from typing import Any, Protocol, TypedDict, TypeVar, Unpack, cast, overload

from .._values.state import State
from ..errors import MiddlewareError
from ..events import Delta
from ..messages import AssistantMessage, Message, ToolMessage
from .hook_checks import check_arguments
from .middleware import Hook, Middleware, ModelFlow, Update
from .model import Model
from .requests import AgentRequest, ModelRequest, RunResult, ToolRequest
from .run import Run
from .tool import Tool

Request = TypeVar("Request")
Response = TypeVar("Response")
Function_contra = TypeVar("Function_contra", contravariant=True)

NodeHook = Callable[[State, Run], Update | Awaitable[Update]]
WrapHook = (
    Callable[[Request], AsyncIterator[Request | Response]]
    | Callable[[Request, Callable[[Request], Awaitable[Response]]], Awaitable[Response]]
)
InputHook = Callable[
    [list[Message], Run], Sequence[Message] | Awaitable[Sequence[Message] | None] | None
]
StreamHook = Callable[[AsyncIterator[Delta], Run], AsyncIterator[Delta]]


class _Options(TypedDict, total=False):
    """The attributes of a `Middleware` that a decorator can set."""

    name: str | None
    tools: Sequence[Tool | Callable[..., Any]]
    state_schema: type | None
    context_schema: type | None
    guard: bool
    approves: bool
    control: bool
    inherit: bool
    models: Sequence[Model]


class _OneHook(Middleware):
    def __init__(self, hook: str, function: Callable[..., Any], options: _Options) -> None:
        if isinstance(function, Middleware):
            raise MiddlewareError(
                f"{function.name} has two hook decorators. Use one on each of two functions, "
                "or subclass Middleware."
            )
        for option, value in options.items():
            if option not in _Options.__optional_keys__:
                advice = "jumps need no declaration" if option == "can_jump_to" else "remove it"
                raise MiddlewareError(f"@{hook} has no option {option!r}: {advice}.")
            setattr(self, option, value)
        self.name = options.get("name") or str(
            getattr(function, "__name__", type(function).__name__)
        )
        self.__doc__ = function.__doc__
        setattr(self, hook, function)

    def __repr__(self) -> str:
        return f"<middleware {self.name}>"


class _Decorator(Protocol[Function_contra]):
    @overload
    def __call__(self, function: Function_contra, /, **options: Unpack[_Options]) -> Middleware: ...
    @overload
    def __call__(
        self, /, **options: Unpack[_Options]
    ) -> Callable[[Function_contra], Middleware]: ...


def _bare_or_with_options(
    make: Callable[[Function_contra], Middleware],
) -> _Decorator[Function_contra]:
    """Let a decorator be written as `@after_model` or as `@after_model(guard=True)`."""

    @wraps(make)
    def decorator(function: Any = None, /, **options: Any) -> Any:
        return partial(make, **options) if function is None else make(function, **options)

    return cast("_Decorator[Function_contra]", decorator)


@_bare_or_with_options
def before_agent(function: NodeHook, /, **options: Unpack[_Options]) -> Middleware:
    """Run `function(state, run)` once, before the first round. It may return a state update."""
    return _OneHook("before_agent", function, options)


@_bare_or_with_options
def before_model(function: NodeHook, /, **options: Unpack[_Options]) -> Middleware:
    """Run `function(state, run)` at the start of each round. It may return a state update."""
    return _OneHook("before_model", function, options)


@_bare_or_with_options
def after_model(function: NodeHook, /, **options: Unpack[_Options]) -> Middleware:
    """Run `function(state, run)` after each reply, before its tools. It may return an update."""
    return _OneHook("after_model", function, options)


@_bare_or_with_options
def after_agent(function: NodeHook, /, **options: Unpack[_Options]) -> Middleware:
    """Run `function(state, run)` last, unless the run fails or pauses. It may return an update."""
    return _OneHook("after_agent", function, options)


@_bare_or_with_options
def wrap_agent(
    function: WrapHook[AgentRequest, RunResult[Any]], /, **options: Unpack[_Options]
) -> Middleware:
    """Wrap the whole run: `result = yield request`.

    An answer that the hook gives without calling the next layer is not recorded on the thread. If
    it calls again, the run goes on from its error, or starts over if it had finished or the input
    is different. After a `resume` the input is empty, so there is nothing to start over from.
    Updates that the hook makes after a paused result are dropped.
    """
    return _OneHook("wrap_agent", function, options)


@_bare_or_with_options
def wrap_model_call(
    function: WrapHook[ModelRequest, AssistantMessage], /, **options: Unpack[_Options]
) -> Middleware:
    """Wrap each round's call to the model: `reply = yield request`."""
    return _OneHook("wrap_model_call", function, options)


@_bare_or_with_options
def wrap_model_attempt(
    function: WrapHook[ModelRequest, AssistantMessage], /, **options: Unpack[_Options]
) -> Middleware:
    """Wrap each request that goes to a model, retries and side calls too: `reply = yield request`.

    It runs inside all `wrap_model_call` hooks.
    """
    return _OneHook("wrap_model_attempt", function, options)


@_bare_or_with_options
def wrap_tool_call(
    function: WrapHook[ToolRequest, ToolMessage], /, **options: Unpack[_Options]
) -> Middleware:
    """Wrap each call to a tool: `result = yield request`."""
    return _OneHook("wrap_tool_call", function, options)


@_bare_or_with_options
def wrap_tool_attempt(
    function: WrapHook[ToolRequest, ToolMessage], /, **options: Unpack[_Options]
) -> Middleware:
    """Wrap each try of a tool call, retries too: `result = yield request`.

    It runs inside all `wrap_tool_call` hooks.
    """
    return _OneHook("wrap_tool_attempt", function, options)


@_bare_or_with_options
def transform_input(function: InputHook, /, **options: Unpack[_Options]) -> Middleware:
    """Run `function(messages, run)` on new input, before anything else sees it.

    It returns the messages to use instead, or None to keep them.
    """
    return _OneHook("transform_input", function, options)


@_bare_or_with_options
def transform_stream(function: StreamHook, /, **options: Unpack[_Options]) -> Middleware:
    """Pass each streamed reply through the async generator `function(deltas, run)`.

    It changes what is shown, not the stored reply.
    """
    return _OneHook("transform_stream", function, options)


def dynamic_prompt(function: Callable[[ModelRequest], str | Awaitable[str]]) -> Middleware:
    """Middleware that sets the system prompt of each model call to `function(request)`."""

    @wraps(function)
    async def set_prompt(request: ModelRequest) -> ModelFlow:
        prompt = function(request)
        if inspect.isawaitable(prompt):
            prompt = await prompt
        if not isinstance(prompt, str):
            raise MiddlewareError(f"{hook} returned {type(prompt).__name__}. Return a string.")
        yield request.replace(system_prompt=prompt)

    middleware = wrap_model_call(set_prompt)
    hook = Hook(middleware, "dynamic_prompt", function)
    check_arguments(hook, "request")
    return middleware
