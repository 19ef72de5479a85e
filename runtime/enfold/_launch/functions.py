"""Middleware around a plain async function, whose calls they see as tool calls."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import msgspec

from .._api.arguments import type_hints
from .._api.hook_checks import as_middleware
from .._api.middleware import Middleware
from .._api.run import current_run
from .._api.tool import Tool
from .._loop.tool_call import run_call
from .._run.tools import ToolsByName
from .._run.view import RunView
from .._support.introspection import is_async, locate
from .._values.pydantic_types import is_pydantic
from .._values.schema import decode_other, encode_other
from .._values.tool_result import as_message, preview
from ..errors import MiddlewareError, ToolCallError
from ..messages import Content, File, Image, ToolCall, ToolMessage
from .runner import PreparedRun, Runner, describe

P = ParamSpec("P")
T = TypeVar("T")

_RETURNED: ContextVar[list[tuple[Any, Any]]] = ContextVar("enfold.returned")


def with_middleware(
    *middleware: Middleware,
) -> Callable[[Callable[P, Awaitable[T]]], Callable[P, Coroutine[Any, Any, T]]]:
    """Decorate an async function, so that each call passes the tool hooks of `middleware`.

    The hooks see the arguments by name in `request.tool_call.args`, and the value as text or
    JSON in a `ToolMessage`. If they pass that on, the caller gets the value itself. If they
    answer with another, it is read as the function's return type; an error result is raised
    as `ToolCallError`. The function itself is `request.tool.original`.

    The caller's value is never consumed: hooks see `"<Type>"` for an iterator, or for a part with
    no JSON form. If the text would not read back as an equal value, `run.cacheable` is false. Such
    a call is not the model's, so it passes no tool hook of an inherited control.
    """
    runner = Runner(as_middleware(middleware))
    for one in middleware:
        mine = one.hooks()
        if mine and not any(hook.name.startswith("wrap_tool") for hook in mine):
            raise MiddlewareError(
                f"{mine[0]} would never run around a function, whose calls are tool calls. "
                'Give it a wrap_tool_call hook, or its option for tools, as in tools="*".'
            )

    def decorate(function: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
        if not is_async(function):
            raise MiddlewareError(f"The function at {locate(function)} must be `async def`.")
        signature = inspect.signature(function)
        return_type = cache(lambda: type_hints(function).get("return", Any))

        async def body(**arguments: Any) -> Any:
            bound = inspect.BoundArguments(signature, arguments)
            value = await function(*bound.args, **bound.kwargs)
            result = as_message(_shown(value, return_type()), ToolCall("call", tool.name))
            if not _reads_back(result, value, return_type()) and (run := current_run()):
                run.cacheable = False
            _RETURNED.get().append((result.content, value))
            return result

        name = getattr(function, "__name__", "")
        named = name if name.isascii() and name.isidentifier() else "function"
        tool = Tool(body, name=named[:64], description=function.__doc__ or "", parameters={})
        tool.original = function
        tools = ToolsByName([tool])

        @wraps(function)
        async def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            call = ToolCall("call", tool.name, dict(bound.arguments))
            value: T = await _FunctionCall(runner, tools, call, return_type).run()
            return value

        return wrapped

    return decorate


class _FunctionCall(PreparedRun):
    """A run that consists of one tool call."""

    def __init__(
        self, runner: Runner, tools: ToolsByName, call: ToolCall, return_type: Callable[[], Any]
    ) -> None:
        outer = current_run()
        super().__init__(runner, describe(context=outer and outer.context))
        self._tools, self._call, self._return_type = tools, call, return_type

    async def _work(self, run: RunView) -> Any:
        turn, call = run.turn, self._call
        turn.use_resources(turn.resources, self._tools)
        turn.calls.open_records()
        returned: list[tuple[Any, Any]] = []
        token = _RETURNED.set(returned)
        try:
            result = await run_call(turn, 0, call, self._tools[call.name])
        finally:
            _RETURNED.reset(token)
        if not isinstance(result, ToolMessage):
            raise result  # This run has no thread, so the pause belongs to an outer run.
        if result.is_error:
            raise ToolCallError(result.text)
        for content, value in reversed(returned):
            if content == result.content:
                return value
        return _read(result.text, self._return_type(), returned, call.name)


def _shown(value: Any, kind: Any) -> Content | ToolMessage:
    """What the hooks see of a value. It is the JSON that `_read` takes, where there is such."""
    if isinstance(value, str):
        return value if kind is str else _unambiguous(value)
    if isinstance(value, ToolMessage):
        return value
    parts = value if isinstance(value, list | tuple) else [value]
    if {Image, File}.isdisjoint(map(type, parts)):
        with suppress(Exception):
            return msgspec.json.encode(value, enc_hook=_encode_unread).decode()
    return preview(value)


def _encode_unread(value: Any) -> Any:
    if is_pydantic(type(value)) and any(isinstance(x, Iterator) for x in vars(value).values()):
        raise TypeError("pydantic would consume the iterator in this model")
    return encode_other(value)


def _reads_back(result: ToolMessage, value: Any, kind: Any) -> bool:
    """Whether a caller who got only this result would have the same value."""
    try:
        again = _read(result.text, kind, [], "")
        is_number = (type(again), type(value)) == (float, int)  # `-> float` allows an int
        return (type(again) is type(value) or is_number) and bool(again == value)
    except Exception:  # an array, for one, refuses to be compared
        return False


def _unambiguous(value: str) -> str:
    """Quote text that would read back as JSON."""
    try:
        msgspec.json.decode(value)
    except ValueError:
        return value
    return msgspec.json.encode(value).decode()


def _read(text: str, kind: Any, returned: list[tuple[Any, Any]], name: str) -> Any:
    if kind is Any and returned and not isinstance(returned[-1][1], str):
        kind = type(returned[-1][1])
    elif kind is Any and returned:
        kind = str if returned[-1][0] == returned[-1][1] else kind
    if kind is str:
        return text
    try:
        return msgspec.json.decode(text, type=kind, dec_hook=decode_other)
    except (TypeError, ValueError) as error:
        if kind is Any or kind == str | None:
            return text
        raise MiddlewareError(
            f"A hook answered for {name} with text that is not its return type: {error}. "
            "Answer with the JSON of such a value."
        ) from None
