"""A cap on the size of a tool result."""

from __future__ import annotations

from enfold import (
    ContextOverflowError,
    Middleware,
    ModelFlow,
    ModelRequest,
    ToolFlow,
    ToolMessage,
    ToolRequest,
)
from enfold.tokens import Shortener, cut

from .._options import check_count
from .._tool_names import Tools, names_of


class ToolResultLimit(Middleware):
    """Cut the middle out of a result whose text exceeds `max_tokens`, and say so in its place.

    The cut comes before the result is stored. Text files count as text. Images and other files
    pass, and so does the result of a `return_direct` tool, which is the run's answer. Results
    that overflow the model's window together are cut further, in the request alone.
    """

    def __init__(self, max_tokens: int = 10_000, *, exclude_tools: Tools = ()) -> None:
        check_count("max_tokens", max_tokens, 25)  # the note about the cut needs that many
        self.max_tokens = max_tokens
        self.exclude_tools = frozenset(names_of(exclude_tools))

    async def wrap_tool_call(self, request: ToolRequest) -> ToolFlow:
        result = yield request
        is_answer = request.tool and request.tool.return_direct and not result.is_error
        if is_answer or request.tool_call.name in self.exclude_tools:
            return
        if (shorter := cut(result, self.max_tokens)) is not result:
            yield shorter

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        shorter = Shortener(request, self._cut_unless_excluded)
        while True:
            try:
                yield request
                return
            except ContextOverflowError as error:
                request = shorter(error)

    def _cut_unless_excluded(self, result: ToolMessage, tokens: int) -> ToolMessage:
        return result if result.name in self.exclude_tools else cut(result, tokens)
