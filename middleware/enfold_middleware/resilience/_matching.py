"""Sorting errors, by default and as options such as `retry_on` say."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from inspect import iscoroutinefunction
from typing import Any

from enfold import EnfoldError, ModelError

Errors = type[Exception] | Iterable[type[Exception]]
Matcher = Errors | Callable[[Exception], bool]

_BUGS = (AssertionError, AttributeError, ImportError, NameError, NotImplementedError, TypeError)


def is_failure(error: Exception) -> bool:
    """Whether the call itself failed. A bug, a spent budget or a guard's veto is something else."""
    return isinstance(error, ModelError) or not isinstance(error, (EnfoldError, *_BUGS))


def is_transient(error: Exception) -> bool:
    """Whether the same call may succeed later. An error can say so itself, with `retryable`."""
    return bool(getattr(error, "retryable", is_failure(error)))


def error_types(option: str, given: Any) -> tuple[type[Exception], ...] | None:
    """The exception classes that an option names, or None if it is a function."""
    if callable(given) and not isinstance(given, type):
        return None
    types = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(one, type) and issubclass(one, Exception) for one in types):
        raise TypeError(f"{option} is {given!r}. Give subclasses of Exception, or a function.")
    return types


def matcher(option: str, given: Any) -> Callable[[Exception], bool]:
    if (types := error_types(option, given)) is not None:
        return partial(_is_one_of, types)
    if iscoroutinefunction(given):
        raise TypeError(f"{option} is async, so its answer would always be true. Use a plain def.")
    test: Callable[[Exception], bool] = given
    return test


def _is_one_of(types: tuple[type[Exception], ...], error: Exception) -> bool:
    return isinstance(error, types)
