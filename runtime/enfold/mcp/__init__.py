"""Tools from MCP servers, through the official client."""

from .._support.extras import needs_extra

with needs_extra("mcp"):
    from ._errors import MCPServerError
    from ._tools import MCPTools

__all__ = ["MCPServerError", "MCPTools"]
