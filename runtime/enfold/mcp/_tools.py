"""An MCP server as a toolset."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import Any
from zlib import crc32

import httpx2
from mcp import types

from .._api.tool import ChangingTools, ForeignTool, Tool, Toolset
from .._support.concurrency import task_group
from ..messages import ToolMessage
from ._calls import Calls
from ._connection import Connection
from ._errors import MCPServerError
from ._transports import Endpoint, Program


class MCPTools(Toolset):
    """The tools of one MCP server, connected for as long as the agent is open.

    `server` is the URL of a streamable HTTP server, which takes `headers` and `auth`; or a program
    that speaks on stdio, which takes `args`, `env` and `cwd`. `include` picks tools by the server's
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
        auth: httpx2.Auth | None = None,
        include: Iterable[str] | None = None,
        prefix: str = "",
        connect_timeout: float = 60.0,
    ) -> None:
        if not isinstance(server, str | os.PathLike) or isinstance(args, str):
            raise TypeError(
                'Pass a URL, or a program and a list of arguments: MCPTools("python", ["app.py"]).'
            )
        server = os.fspath(server)
        self._transport: Program | Endpoint
        if server.lower().startswith(("http://", "https://")):
            if args or env or cwd:
                raise ValueError("args, env and cwd are for a program, and this server is a URL.")
            self._transport = Endpoint(server, headers or {}, auth, connect_timeout)
        elif headers or auth:
            raise ValueError(
                "headers and auth are for a server whose URL starts with http:// or https://."
            )
        else:
            words = [os.fspath(arg) for arg in args]
            self._transport = Program(server, words, env or {}, os.fspath(cwd) if cwd else None)
        self._include = None
        if include is not None:
            self._include = {include} if isinstance(include, str) else set(include)
        self._prefix = prefix
        self._connect_timeout = connect_timeout
        self.name = f"MCPTools({self._transport.label})"

    async def lifespan(self) -> AsyncIterator[ChangingTools]:
        tools = ChangingTools()
        known: dict[str, tuple[types.Tool, Tool]] = {}  # By the server's names, chosen or not.

        def update(listing: list[types.Tool]) -> None:
            before = known.copy()
            known.clear()
            safe_names = Counter(map(_safe, {listed.name for listed in listing}))
            for listed in listing:
                # Middleware may know a tool by its identity, so one that is unchanged is kept.
                was, tool = before.get(listed.name, (None, None))
                name = self._name_for_model(listed.name, safe_names)
                if tool is None or was != listed or tool.name != name:
                    tool = _tool(calls, listed, name)
                known.setdefault(listed.name, (listed, tool))
            chosen = known if self._include is None else self._include
            tools.replace([tool for name, (_, tool) in known.items() if name in chosen])

        async with task_group() as tasks:
            connection = Connection(self._transport, self._connect_timeout, tasks, update)
            calls = Calls(connection, self._transport.label, tasks)
            await connection.open()
            if missing := (self._include or set()).difference(known):
                raise MCPServerError(
                    f"The MCP server {self._transport.label} has no tool {min(missing)!r}, which "
                    f"include= names. It has: {', '.join(known)}."
                )
            yield tools
            tasks.cancel_scope.cancel()

    def _name_for_model(self, name: str, safe_names: Counter[str]) -> str:
        safe = _safe(self._prefix + name)
        # Shortening or replacing characters could give two tools one name, so add a checksum.
        is_shared = name != _safe(name) and safe_names[_safe(name)] > 1
        if is_shared or not 0 < len(safe) <= 64 or not name.isascii():
            return f"{safe[:55]}_{crc32(name.encode()):08x}"
        return safe


def _safe(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def _tool(calls: Calls, listed: types.Tool, name: str) -> Tool:
    async def call(**args: Any) -> ToolMessage:
        return await calls.call(listed, args)

    return ForeignTool(
        call,
        name=name,
        description=listed.description or listed.title or "",
        parameters={"properties": {}, **listed.input_schema},
    )
