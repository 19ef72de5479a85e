"""Mending what servers commonly get wrong, before the client checks it against the specification.

Otherwise one sloppy tool would cost all the others, and one odd block the whole result.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

_BLOCK_TYPES = ("text", "image", "audio", "resource", "resource_link")


async def mend_replies(message: Any, call_next: Callable[[Any], Awaitable[Any]]) -> Any:
    """A middleware of the MCP client, which gets each result as plain JSON data."""
    result = await call_next(message)
    if message.method == "tools/list" and isinstance(result.get("tools"), list):
        return result | {"tools": [_tool(one) for one in result["tools"] if isinstance(one, dict)]}
    if message.method == "tools/call" and result.get("resultType", "complete") == "complete":
        blocks = result.get("content") or []
        if isinstance(blocks, list):
            return result | {"content": [_block(one) for one in blocks]}
    return result


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    given = tool.get("inputSchema")
    schema = given if isinstance(given, dict) else {}
    schema = {key: value for key, value in schema.items() if value is not None}
    # Results are not checked against `outputSchema`, so a wrong one need do no harm.
    return tool | {"inputSchema": schema | {"type": "object"}, "outputSchema": None}


def _block(block: Any) -> Any:
    if not isinstance(block, dict) or block.get("type") in _BLOCK_TYPES:
        return block
    note = f"[Content of the type {block.get('type')}, which cannot be shown]"
    return {"type": "text", "text": note}
