"""An MCP server built with the official SDK. Run it with the argument stdio or http."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import BlobResourceContents, EmbeddedResource

server = MCPServer("test", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool(name="files.read")
def read(run: str) -> list:
    return [f"Größe {run}", Image(data=b"png", format="png")]


@server.tool()
def report() -> EmbeddedResource:
    blob = BlobResourceContents(
        uri="file:///q%201.pdf", mime_type="application/pdf", blob="JVBERg=="
    )
    return EmbeddedResource(resource=blob)


@server.tool()
def refuse() -> str:
    raise ToolError("Not today.")


@server.tool()
def setting(name: str, context: Context) -> str:
    request = context.request_context.request
    return (request.headers if request else os.environ).get(name, "unset")


@server.tool()
def spawn() -> str:
    """Start a child that shares the server's pipes, and give the ids of both."""
    return f"{os.getpid()} {subprocess.Popen(['sleep', '100']).pid}"


@server.tool()
def die() -> str:
    os._exit(1)


@server.tool()
async def hang(mark: str) -> str:
    Path(mark).write_text("started")
    try:
        await anyio.sleep(100)
    finally:
        Path(mark).write_text("stopped")
    return "never"


if __name__ == "__main__":
    if sys.argv[1] == "stdio":
        server.run()
    else:
        listener = socket.create_server(("127.0.0.1", 0))
        print(listener.getsockname()[1], flush=True)
        config = uvicorn.Config(server.streamable_http_app(), log_level="critical")
        uvicorn.Server(config).run([listener])
