"""A cap on the size of a tool result."""

from __future__ import annotations

from enfold import Middleware, ToolFlow, ToolRequest

from .._options import check_count
from .._text_files import split_text
from .._tool_names import Tools, names_of
from ._tokens import estimate_tokens, fitting

_NOTE = "\n[{} characters left out here. To see them, ask for less.]\n"


class ToolResultLimit(Middleware):
    """Cut the middle out of a result whose text exceeds `max_tokens`, and say so in its place.

    The cut comes before the result is stored. Text files count as text. Images and other files
    pass, and so does the result of a `return_direct` tool, which is the run's answer.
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
        text, others = split_text(result)
        if estimate_tokens(text) <= self.max_tokens:
            return
        room = self.max_tokens - estimate_tokens(_NOTE.format(len(text)))
        head = fitting(text, room - room // 3)
        tail = fitting(text[-4 * room :][::-1], room // 3)
        text = text[:head] + _NOTE.format(len(text) - head - tail) + text[len(text) - tail :]
        yield result.replace(content=(text, *others) if others else text)
