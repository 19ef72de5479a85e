"""Refusing middleware that would fail late, or silently do nothing."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from .._support.introspection import is_async, is_flow, locate, underlying
from ..errors import MiddlewareError
from .middleware import HOOKS, WRAP_HOOKS, Hook, Middleware

_CANNOT_GUARD = {"wrap_agent", "transform_stream", "lifespan"}
_HOOK_PREFIXES = ("before_", "after_", "wrap_", "abefore_", "aafter_", "awrap_")


def as_middleware(items: Iterable[Any]) -> tuple[Middleware, ...]:
    if isinstance(items, Middleware):
        raise MiddlewareError(f"`middleware` is a list: write middleware=[{items.name}].")
    found = tuple(items)
    for item in found:
        if isinstance(item, Middleware):
            continue
        if isinstance(item, type) and issubclass(item, Middleware):
            raise MiddlewareError(f"{item.__name__} is a class. Pass {item.__name__}() instead.")
        if inspect.isroutine(item):
            raise MiddlewareError(
                f"{item.__name__} ({locate(item)}) is a plain function. Decorate it with the "
                "hook that it is, such as @wrap_model_call or @before_model."
            )
        raise MiddlewareError(f"{item!r} is not a middleware. Subclass enfold.Middleware.")
    return found


def checked_hooks(middleware: Middleware) -> list[Hook]:
    _check_names(middleware)
    hooks = middleware.hooks()
    for hook in hooks:
        check_hook(hook)
    if not hooks and not _brings_something(middleware):
        raise MiddlewareError(
            f"{middleware.name} has no hook, tool or schema, so it would do nothing. "
            f"Define one of: {', '.join(HOOKS)}."
        )
    if middleware.guard and hooks and {hook.name for hook in hooks} <= _CANNOT_GUARD:
        raise MiddlewareError(
            f"{hooks[0]} cannot guard by itself: the original would still be stored. Guard input "
            "in transform_input, replies in after_model, and tool results in wrap_tool_call."
        )
    return hooks


def _brings_something(middleware: Middleware) -> bool:
    methods = ("uses", "hooks", "instrument", "check_tools", "check_agent")
    return bool(middleware.tools or middleware.state_schema or middleware.context_schema) or any(
        getattr(type(middleware), name) is not getattr(Middleware, name) for name in methods
    )


def _check_names(middleware: Middleware) -> None:
    for holder in (middleware, *type(middleware).__mro__[:-1]):
        if holder is Middleware:
            continue
        for name, value in vars(holder).items():
            if name[0] == "_" or name in HOOKS or not inspect.isroutine(value):
                continue
            if meant := _hook_meant_by(name):
                raise MiddlewareError(
                    f"{Hook(middleware, name, value)} is not a hook, so it would never run. "
                    f"Did you mean {meant}? If it is a helper, start its name with an underscore."
                )


@lru_cache(1024)
def _hook_meant_by(name: str) -> str | None:
    from difflib import get_close_matches

    if name == "modify_model_request":
        return "wrap_model_call"
    cutoff = 0 if name.startswith(_HOOK_PREFIXES) else 0.8
    return next(iter(get_close_matches(name.lower(), HOOKS, 1, cutoff)), None)


def check_hook(hook: Hook) -> None:
    function = hook.function
    if isinstance(function, Middleware):
        raise MiddlewareError(f"{hook.label} is a method, so it needs no decorator: remove it.")
    if not callable(function):
        raise MiddlewareError(f"{hook.label} is {function!r}. Make it a function.")
    if hook.name in WRAP_HOOKS:
        if is_flow(function):
            check_arguments(hook, "request")
        elif is_async(function):
            check_arguments(hook, "request", "handler", otherwise=", or `yield request`")
        else:
            raise MiddlewareError(
                f"{hook} is not async. Write `async def {hook.name}(request)` and `yield request`, "
                f"or `async def {hook.name}(request, handler)` and `await handler(request)`."
            )
    elif hook.name in ("transform_stream", "lifespan"):
        if not is_flow(function):
            raise MiddlewareError(f"{hook} must be an async generator: `async def`, with `yield`.")
        check_arguments(hook, *(() if hook.name == "lifespan" else ("deltas", "run")))
    elif is_flow(function) or inspect.isgeneratorfunction(underlying(function)):
        raise MiddlewareError(f"{hook} yields, which only a wrap hook does. Use `return`.")
    else:
        check_arguments(hook, "messages" if hook.name == "transform_input" else "state", "run")


def check_arguments(hook: Hook, *names: str, otherwise: str = "") -> None:
    signature = inspect.signature(hook.function)
    try:
        signature.bind(*names)
    except TypeError:
        raise MiddlewareError(
            f"{hook} takes ({', '.join(signature.parameters)}). "
            f"Make it take ({', '.join(names)}){otherwise}."
        ) from None
