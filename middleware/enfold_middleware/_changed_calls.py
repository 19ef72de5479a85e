"""Tool calls that other hooks may have changed."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial

from enfold import Hook, Tool, ToolHandler, ToolMessage, ToolRequest

from ._calling import replace_function


def tool_of(request: ToolRequest) -> Tool | None:
    """The tool that will run, even if a hook has renamed the call."""
    tool, name = request.tool, request.tool_call.name
    return tool if tool is not None and tool.name == name else request.run.tools.get(name, tool)


def on_change(
    hook: Hook, judge: Callable[[ToolRequest, ToolHandler], Awaitable[ToolMessage]]
) -> Hook:
    """A tool hook whose calls go through `judge(request, handler)` if it has changed them."""
    around = hook.as_handler()

    def inner(
        given: ToolRequest, handler: ToolHandler, passed: ToolRequest
    ) -> Awaitable[ToolMessage]:
        changed = (passed.tool_call, passed.tool) != (given.tool_call, given.tool)
        return judge(passed, handler) if changed else handler(passed)

    async def watched(request: ToolRequest, handler: ToolHandler) -> ToolMessage:
        result: ToolMessage = await around(request, partial(inner, request, handler))
        return result

    return replace_function(hook, watched)
