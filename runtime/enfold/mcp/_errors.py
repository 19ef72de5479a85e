"""The ways in which a request to an MCP server fails to get an answer."""

from ..errors import EnfoldError


class MCPServerError(EnfoldError):
    """An MCP server cannot be reached, or has gone away."""


class NotRunError(MCPServerError):
    """The request certainly had no effect, so it may be sent again in a new session."""


class ConnectionLostError(MCPServerError):
    """The request may have had its effect. `ToolRetry` can tell that from the name of the class."""
