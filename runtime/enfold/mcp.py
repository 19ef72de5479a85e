"""Tools from MCP servers, through the official client."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit
from zlib import crc32

import anyio
import httpx2
import msgspec

from ._api.tool import ForeignTool, Tool, Toolset
from ._support.concurrency import task_group, unwrap
from ._support.extras import needs_extra
from ._values.files import from_base64
from .errors import EnfoldError
from .messages import Image, Part, ToolMessage

with needs_extra("mcp"):
    import mcp
    from mcp import types
    from mcp.client.streamable_http import streamable_http_client

__all__ = ["MCPServerError", "MCPTools"]

# The client makes the server a process group, but kills that only if the server lingers. This
# kills it whenever the server ends, so that nothing it started stays behind or holds its pipes.
_SUPERVISOR = '"$@"; kill -s KILL -- -$$'


class MCPServerError(EnfoldError):
    """An MCP server cannot be reached, or has gone away."""


class MCPTools(Toolset):
    """The tools of one MCP server, connected for as long as the agent is open.

    `server` is the URL of a streamable HTTP server, which takes `headers`; or a program that
    speaks on stdio, which takes `args`, `env` and `cwd`. `include` picks tools by the server's
    names for them, and `prefix` goes before the names that the model sees.
    """

    def __init__(
        self,
        server: str | os.PathLike[str],
        args: Sequence[str | os.PathLike[str]] = (),
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        include: Iterable[str] | None = None,
        prefix: str = "",
        connect_timeout: float = 60.0,
    ) -> None:
        if not isinstance(server, str | os.PathLike) or isinstance(args, str):
            raise TypeError(
                'Pass a URL, or a program and a list of arguments: MCPTools("python", ["app.py"]).'
            )
        self._server = os.fspath(server)
        self._is_http = self._server.lower().startswith(("http://", "https://"))
        if self._is_http and (args or env or cwd):
            raise ValueError("args, env and cwd are for a program, and this server is a URL.")
        if headers and not self._is_http:
            raise ValueError("headers are for a server whose URL starts with http:// or https://.")
        self._args = [os.fspath(arg) for arg in args]
        self._env = dict(env or {})
        self._cwd = os.fspath(cwd) if cwd else None
        self._headers = {name: value.strip() for name, value in (headers or {}).items()}
        if not all(value.isascii() and value.isprintable() for value in self._headers.values()):
            raise ValueError("Each header must be one line of ASCII.")
        self._include = None
        if include is not None:
            self._include = {include} if isinstance(include, str) else set(include)
        self._prefix = prefix
        self._connect_timeout = connect_timeout
        # Errors use this label. The rest of a URL, and a program's arguments, may hold a key.
        host = urlsplit(self._server).netloc.rpartition("@")[2] if self._is_http else ""
        self._label = host or Path(self._server).name
        self.name = f"MCPTools({self._label})"

    async def lifespan(self) -> AsyncIterator[list[Tool]]:
        # The client lives in a task of its own. There, a failing transport cannot cancel the
        # agent's block, and asyncio's `task.cancel()` cannot cut the server's shutdown short.
        link = _Link(self._label)
        async with task_group() as group:
            group.start_soon(self._hold, link)
            with anyio.move_on_after(self._connect_timeout):
                await link.settled.wait()
            if link.client is None:
                raise self._not_connected(link) from link.failure
            yield [self._tool(link, listed) for listed in self._chosen(link.tools)]
            group.cancel_scope.cancel()

    async def _hold(self, link: _Link) -> None:
        try:
            async with AsyncExitStack() as stack:
                transport = await self._http(stack, link) if self._is_http else self._stdio()
                client = mcp.Client(transport, validate_tool_results=False)
                await stack.enter_async_context(client)
                link.tools = await _list_tools(client)
                link.client = client
                link.settled.set()
                await anyio.sleep_forever()
        except Exception as error:
            link.failure = unwrap(error)
        finally:
            link.client = None
            link.settled.set()

    async def _http(self, stack: AsyncExitStack, link: _Link) -> Any:
        async def note(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                link.status = response.status_code  # the client's errors leave it out

        # No limit on reading: how long a tool may take is for middleware to say.
        timeout = httpx2.Timeout(None, connect=self._connect_timeout)
        http = httpx2.AsyncClient(
            headers=self._headers, timeout=timeout, event_hooks={"response": [note]}
        )
        await stack.enter_async_context(http)
        return streamable_http_client(
            self._server, http_client=http, keep_open_on_network_error=True
        )

    def _stdio(self) -> Any:
        name = self._server
        if os.path.dirname(name):
            name = os.path.abspath(os.path.join(self._cwd or "", name))
        program = shutil.which(name, path=self._env.get("PATH"))
        if program is None:
            raise FileNotFoundError("there is no such program; its arguments go in a list after it")
        command = [program, *self._args]
        if os.name == "posix":
            command = ["/bin/sh", "-c", _SUPERVISOR, "sh", *command]
        server = mcp.StdioServerParameters(
            command=command[0], args=command[1:], env=self._env, cwd=self._cwd
        )
        # None inherits the real stderr. A notebook's `sys.stderr` cannot be given to a process.
        return mcp.stdio_client(server, errlog=None)  # type: ignore[arg-type]

    def _not_connected(self, link: _Link) -> MCPServerError:
        if link.failure is None:
            cause, remedy = f"no answer in {self._connect_timeout:g} s", "Raise connect_timeout="
        else:
            cause = str(link.failure) or type(link.failure).__name__
            if link.status >= 300:
                cause = f"HTTP {link.status}: {cause}"
            remedy = (
                "Check its URL and headers" if self._is_http else "Check its command and stderr"
            )
        return MCPServerError(f"Cannot connect to the MCP server {self._label}: {cause}. {remedy}.")

    def _chosen(self, tools: list[types.Tool]) -> list[types.Tool]:
        if self._include is None:
            return tools
        names = [tool.name for tool in tools]
        if missing := self._include.difference(names):
            raise MCPServerError(
                f"The MCP server {self._label} has no tool {min(missing)!r}, which include= "
                f"names. It has: {', '.join(names)}."
            )
        return [tool for tool in tools if tool.name in self._include]

    def _tool(self, link: _Link, listed: types.Tool) -> Tool:
        async def call(**args: Any) -> ToolMessage:
            return await link.call(listed.name, args)

        name = re.sub(r"[^A-Za-z0-9_-]", "_", self._prefix + listed.name)
        # Shortening or replacing characters could give two tools one name, so add a checksum.
        if len(name) > 64 or not listed.name.isascii():
            name = f"{name[:55]}_{crc32(listed.name.encode()):08x}"
        return ForeignTool(
            call,
            name=name,
            description=listed.description or listed.title or "",
            parameters={"properties": {}, **listed.input_schema},
        )


class _Link:
    """One connection. `settled` is set once it is up, or has failed."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.settled = anyio.Event()
        self.client: mcp.Client | None = None
        self.tools: list[types.Tool] = []
        self.failure: BaseException | None = None
        self.status = 0  # of the last HTTP reply

    async def call(self, name: str, args: dict[str, Any]) -> ToolMessage:
        if self.client is None:
            raise self._lost(name) from self.failure
        try:
            result = await self.client.call_tool(name, args)
        except (mcp.ConnectionClosedError, mcp.SessionNotFoundError) as error:
            raise self._lost(name) from error
        except mcp.MCPError as error:  # the server is there, and turned the call down
            return ToolMessage(f"Error: {error}", is_error=True)
        parts = [_part(block) for block in result.content]
        if not parts and result.structured_content is not None:
            parts = [msgspec.json.encode(result.structured_content).decode()]
        texts = [part for part in parts if isinstance(part, str)]
        content = "\n".join(texts) if len(texts) == len(parts) else parts
        return ToolMessage(content, is_error=result.is_error)

    def _lost(self, tool: str) -> MCPServerError:
        return MCPServerError(
            f"The MCP server {self.label} has stopped or closed the connection, so the outcome "
            f"of {tool!r} is unknown. Open the agent again to reconnect."
        )


async def _list_tools(client: mcp.Client) -> list[types.Tool]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


def _part(block: types.ContentBlock) -> Part:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent():
            return Image(f"data:{block.mime_type};base64,{block.data}")
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return resource.text
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            with suppress(ValueError):
                name = unquote(urlsplit(str(resource.uri)).path.rpartition("/")[2])
                return from_base64(resource.blob, resource.mime_type, name)
            return f"[A binary resource that cannot be shown: {resource.uri}]"
        case types.ResourceLink():
            return f"[A link to the resource {block.name}: {block.uri}]"
    return f"[Content of the type {block.type}, which cannot be shown]"
