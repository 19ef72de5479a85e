"""Sorting errors, by default and as options such as `retry_on` say."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from inspect import iscoroutinefunction
from typing import Any

from enfold import EnfoldError, ModelError, RejectedError, ResumeError

Errors = type[Exception] | Iterable[type[Exception]]
Matcher = Errors | Callable[[Exception], bool]

_BUGS = (AssertionError, AttributeError, ImportError, NameError, NotImplementedError, TypeError)


def stops_the_run(error: BaseException) -> bool:
    """Whether it is a refused resume, or a rejection that does not invite another try."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(stops_the_run, error.exceptions))
    if isinstance(error, RejectedError):
        return not getattr(error, "retryable", False)
    return isinstance(error, ResumeError)


def is_failure(error: Exception) -> bool:
    """Whether the call itself failed. A bug, a spent budget or a guard's veto is something else."""
    if stops_the_run(error):
        return False
    return isinstance(error, ModelError) or not isinstance(error, (EnfoldError, *_BUGS))


def is_transient(error: Exception) -> bool:
    """Whether the same call may succeed later. An error can say so itself, with `retryable`."""
    return not stops_the_run(error) and bool(getattr(error, "retryable", is_failure(error)))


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
        return partial(is_one_of, types)
    if iscoroutinefunction(given):
        raise TypeError(f"{option} is async, so its answer would always be true. Use a plain def.")
    return partial(_passes, given)


def is_one_of(types: tuple[type[Exception], ...], error: Exception) -> bool:
    """Whether the error is of one of the types. A rejection matches only a rejection's class."""
    if stops_the_run(error):
        types = tuple(one for one in types if issubclass(one, RejectedError))
    return isinstance(error, types)


def _passes(test: Callable[[Exception], bool], error: Exception) -> bool:
    return not stops_the_run(error) and test(error)
