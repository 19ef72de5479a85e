"""Finding out what kind of function a callable is, and where it is written."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any


def underlying(function: Any) -> Any:
    """The function whose kind tells what calling `function` gives."""
    while True:
        if inspect.isasyncgenfunction(function) or inspect.iscoroutinefunction(function):
            return function
        if isinstance(function, partial):
            function = function.func
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif callable(function) and not inspect.isroutine(function):
            return type(function).__call__
        else:
            return function


def is_flow(function: Any) -> bool:
    return inspect.isasyncgenfunction(underlying(function))


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(underlying(function))


def locate(function: Any) -> str:
    code = getattr(inspect.unwrap(underlying(function)), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else "no source"
