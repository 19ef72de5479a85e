"""Middleware of one hook, made from a function."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any, overload

from ..errors import MiddlewareError
from .hook_checks import check_arguments
from .middleware import Hook, Middleware, ModelFlow
from .requests import ModelRequest

Function = Callable[..., Any]

_OPTIONS = (
    "name",
    "tools",
    "state_schema",
    "context_schema",
    "guard",
    "approves",
    "control",
    "inherit",
    "models",
)


class _OneHook(Middleware):
    def __init__(self, hook: str, function: Function, **options: Any) -> None:
        for option, value in options.items():
            if option not in _OPTIONS:
                advice = "jumps need no declaration" if option == "can_jump_to" else "remove it"
                raise MiddlewareError(f"@{hook} has no option {option!r}: {advice}.")
            setattr(self, option, value)
        self.name = options.get("name") or getattr(function, "__name__", type(function).__name__)
        self.__doc__ = function.__doc__
        setattr(self, hook, function)

    def __repr__(self) -> str:
        return f"<middleware {self.name}>"


class _Decorator:
    """Use it bare, or with the attributes of a `Middleware`: `@after_model(guard=True)`."""

    def __init__(self, hook: str) -> None:
        self._hook = hook

    def __repr__(self) -> str:
        return f"<decorator {self._hook}>"

    @overload
    def __call__(self, function: Function, /, **options: Any) -> Middleware: ...
    @overload
    def __call__(self, /, **options: Any) -> Callable[[Function], Middleware]: ...
    def __call__(self, function: Function | None = None, /, **options: Any) -> Any:
        if function is None:
            return partial(self, **options)
        if isinstance(function, Middleware):
            raise MiddlewareError(
                f"{function.name} has two hook decorators. Use one on each of two functions, "
                "or subclass Middleware."
            )
        return _OneHook(self._hook, function, **options)


before_agent = _Decorator("before_agent")
before_model = _Decorator("before_model")
after_model = _Decorator("after_model")
after_agent = _Decorator("after_agent")
wrap_agent = _Decorator("wrap_agent")
wrap_model_call = _Decorator("wrap_model_call")
wrap_model_attempt = _Decorator("wrap_model_attempt")
wrap_tool_call = _Decorator("wrap_tool_call")
wrap_tool_attempt = _Decorator("wrap_tool_attempt")
transform_input = _Decorator("transform_input")
transform_stream = _Decorator("transform_stream")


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
