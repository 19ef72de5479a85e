"""An MCP server built with the official SDK.

Its arguments are `stdio` or `http`, then `stateless` or `sessions` for the version of the protocol,
and then perhaps a port.
"""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Elicit, Image, MCPServer, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import BlobResourceContents, EmbeddedResource, ToolAnnotations
from pydantic import BaseModel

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


@server.tool()
async def nap(mark: str) -> str:
    Path(mark).touch()
    await anyio.sleep(0.3)
    return "rested"


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def large(size: int) -> str:
    return "x" * size


@server.tool()
async def unlock(name: str, context: Context) -> str:
    server.add_tool(lambda: "found", name=name)
    if context.protocol_version < "2026":
        await context.session.send_tool_list_changed()
    else:
        await context.notify_tools_changed()
    return "unlocked"


class Seats(BaseModel):
    count: int


def ask_seats(log: str) -> Elicit[Seats]:
    with Path(log).open("a") as file:
        file.write("asked\n")
    return Elicit(f"How many seats for {Path(log).name}?", Seats)


@server.tool()
def book(log: str, seats: Annotated[Seats, Resolve(ask_seats)]) -> str:
    with Path(log).open("a") as file:
        file.write("booked\n")
    return f"{seats.count} booked"


@server.tool()
async def reserve(ctx: Context) -> str:
    return f"{(await ctx.elicit('How many?', Seats)).data.count} reserved"


server.tool(name="quote", annotations=ToolAnnotations(read_only_hint=True))(reserve)


def with_sessions(app):
    """Refuse the stateless protocol, as servers from before it do."""

    async def older(scope, receive, send):
        if dict(scope.get("headers", ())).get(b"mcp-protocol-version", b"") < b"2026":
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": 400})
        return await send({"type": "http.response.body", "body": b"Unsupported protocol version"})

    return older


def main(transport, protocol="stateless", port="0"):
    if transport == "http":
        listener = socket.create_server(("127.0.0.1", int(port)))
        print(listener.getsockname()[1], flush=True)
        app = server.streamable_http_app()
        app = with_sessions(app) if protocol == "sessions" else app
        uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
        return
    if protocol == "sessions":
        probe = json.loads(sys.stdin.buffer.raw.readline())
        error = {"code": -32601, "message": "Method not found"}
        print(json.dumps({"jsonrpc": "2.0", "id": probe["id"], "error": error}), flush=True)
    server.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
