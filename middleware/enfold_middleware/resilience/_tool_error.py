"""Telling the model of a tool's exception, so that the run goes on."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from inspect import signature
from typing import cast

from enfold import File, Image, ToolFlow, ToolMessage, ToolRequest

from .._calling import maybe_await
from .._tool_names import ForTools, Tools
from ._matching import Errors, error_types, is_one_of, stops_the_run
from ._outcome import outcome_is_unknown

ErrorContent = str | Sequence[str | Image | File] | None
Handler = Callable[[Exception, ToolRequest], ErrorContent | Awaitable[ErrorContent]]

_MAX_DETAIL = 2000


class ToolError(ForTools):
    """Turn chosen exceptions into error results. Any other still ends the run.

    `on_error` is exception classes, or a function `(error, request)` that returns what the model
    is to see, or None to let the error rise. With classes, the model sees the error's type, and
    its text only if that very class is named: a subclass may be a library's, and quote a key.
    """

    def __init__(
        self, on_error: Errors | Handler, *, tools: Tools | None = None, check_names: bool = True
    ) -> None:
        super().__init__(tools, check_names)
        self._on_error = _as_handler(on_error)

    async def wrap_tool_call(self, request: ToolRequest) -> ToolFlow:
        try:
            yield request
        except Exception as error:
            covered = self._covers(request.tool_call.name)
            content = await maybe_await(self._on_error(error, request)) if covered else None
            if content is None:
                raise
            yield ToolMessage(content, is_error=True)


def _as_handler(given: Errors | Handler) -> Handler:
    if (types := error_types("on_error", given)) is not None:
        return partial(_describe_only, types)
    handler = cast(Handler, given)
    try:
        signature(handler).bind("error", "request")
    except TypeError:
        raise TypeError("on_error must take two arguments: (error, request).") from None
    return partial(_ask, handler)


def _ask(
    handler: Handler, error: Exception, request: ToolRequest
) -> ErrorContent | Awaitable[ErrorContent]:
    return None if stops_the_run(error) else handler(error, request)


def _describe_only(
    types: tuple[type[Exception], ...], error: Exception, request: ToolRequest
) -> ErrorContent:
    return describe(error, with_text=type(error) in types) if is_one_of(types, error) else None


def describe(error: Exception, *, with_text: bool = False) -> str:
    """What the model is told. A network error's text often has a URL, so it is never quoted."""
    kind = type(error).__name__
    if outcome_is_unknown(error):
        return f"{kind}: The outcome is unknown. The call may have had its effect."
    detail = str(error)[:_MAX_DETAIL].encode(errors="replace").decode() if with_text else ""
    return f"{kind}: {detail}" if detail else kind
