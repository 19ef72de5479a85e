"""Trying a failed call again. A retry is a `yield` in a loop."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from itertools import count
from typing import Literal

import anyio

from enfold import (
    AssistantMessage,
    Middleware,
    ModelFlow,
    ModelRequest,
    ToolFlow,
    ToolMessage,
    ToolRequest,
)

from .._calling import maybe_await
from .._clock import LONGEST_ADVICE
from .._tool_names import ForTools, Tools
from ._backoff import Backoff, read_retry_on
from ._budget import RetryBudget
from ._matching import Matcher
from ._outcome import outcome_is_unknown
from ._tool_error import describe

ToText = Callable[[Exception], str | Awaitable[str]]


class ModelRetry(Middleware):
    """Call the model again after an error that may pass.

    The wait is never less than the provider advised. The last error is raised when the retries are
    spent, or the wait would end past the caller's deadline.

    Args:
        on_failure: A function, whose text is the reply in place of the last error. The run is then
            "incomplete".
        initial_delay: Seconds before the first retry.
        backoff_factor: What each further wait is multiplied by. 0 keeps it constant.
        max_delay: Where the wait stops growing.
        max_retry_after: Give up if the provider advises a longer wait.
        budget: Give up if this has no room for a retry.
    """

    def __init__(
        self,
        max_retries: int = 2,
        *,
        retry_on: Matcher | None = None,
        on_failure: Literal["error"] | ToText = "error",
        initial_delay: float = 1.0,
        backoff_factor: float = 2.0,
        max_delay: float = 60.0,
        jitter: bool = True,
        max_retry_after: float = LONGEST_ADVICE,
        budget: RetryBudget | None = None,
    ) -> None:
        if on_failure != "error" and not callable(on_failure):
            raise ValueError(
                f"on_failure is {on_failure!r}, but a model's error is never passed off as its "
                'answer. Use "error", or a function from the error to a reply of your own.'
            )
        self._backoff = Backoff(
            max_retries, initial_delay, backoff_factor, max_delay, jitter, max_retry_after, budget
        )
        self._retry_on = read_retry_on(retry_on)
        self._on_failure = on_failure

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        self._backoff.count_call()
        for attempts in count(1):
            try:
                yield request
                return
            except Exception as error:  # a pause or a cancellation is not an Exception
                if not self._retry_on(error):
                    raise
                if (delay := self._backoff.delay(attempts, error)) is None:
                    # The text of `on_failure` is for the user. A side call must fail, or the text
                    # could become a summary.
                    if not callable(self._on_failure) or request.purpose != "reply":
                        raise
                    text = await _text(self._on_failure, error)
                    yield AssistantMessage(text, finish_reason="error")
                    return
            await anyio.sleep(delay)


class ToolRetry(ForTools):
    """Call a tool again after it raised, with the options and the waits of `ModelRetry`.

    When it gives up, `on_failure` decides: "continue" tells the model the error's type, "error"
    raises it, and a function gives the text for the model. A call that timed out or lost its
    connection may have had its effect, so it is repeated only if the tool is `idempotent`.
    """

    def __init__(
        self,
        max_retries: int = 2,
        *,
        tools: Tools | None = None,
        retry_on: Matcher | None = None,
        on_failure: Literal["continue", "error"] | ToText = "continue",
        initial_delay: float = 1.0,
        backoff_factor: float = 2.0,
        max_delay: float = 60.0,
        jitter: bool = True,
        max_retry_after: float = LONGEST_ADVICE,
        budget: RetryBudget | None = None,
        check_names: bool = True,
    ) -> None:
        if on_failure not in ("continue", "error") and not callable(on_failure):
            raise ValueError(
                f'on_failure is {on_failure!r}. Use "continue", "error", or a function from the '
                "error to text for the model."
            )
        super().__init__(tools, check_names)
        self._backoff = Backoff(
            max_retries, initial_delay, backoff_factor, max_delay, jitter, max_retry_after, budget
        )
        self._retry_on = read_retry_on(retry_on)
        self._on_failure = on_failure

    async def wrap_tool_call(self, request: ToolRequest) -> ToolFlow:
        name = request.tool_call.name
        if not self._covers(name):
            yield request
            return
        self._backoff.count_call()
        idempotent = request.tool is not None and request.tool.idempotent
        for attempts in count(1):
            try:
                yield request
                return
            except Exception as error:
                if not self._retry_on(error):
                    raise
                unsafe = not idempotent and outcome_is_unknown(error)
                if unsafe or (delay := self._backoff.delay(attempts, error)) is None:
                    if callable(self._on_failure):
                        text = await _text(self._on_failure, error)
                    elif self._on_failure == "continue" and request.run.agent is not None:
                        text = f"{name} failed after {attempts} attempt(s). {describe(error)}"
                    else:  # around a plain function, too, where there is no model to tell
                        raise
                    yield ToolMessage(text, is_error=True)
                    return
            await anyio.sleep(delay)


async def _text(on_failure: ToText, error: Exception) -> str:
    text = await maybe_await(on_failure(error))
    if not isinstance(text, str):
        raise TypeError(f"on_failure returned {type(text).__name__}. Return text, or raise.")
    return text
