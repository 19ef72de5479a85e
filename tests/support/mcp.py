"""Real and scripted MCP servers, and agents that make the call which a test gives them."""

import contextlib
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from enfold import Agent, AssistantMessage, ToolCall
from enfold.mcp import MCPTools
from enfold.testing import FunctionModel
from support.http_server import Answer, Server

SERVER = Path(__file__).with_name("mcp_server.py")

# The default suite runs such a test on one loop, and the slow suite on the other.
slow_on_trio = pytest.mark.parametrize(
    "anyio_backend", ["asyncio", pytest.param("trio", marks=pytest.mark.slow)], indirect=True
)


def stdio(protocol="stateless", **options):
    return MCPTools(sys.executable, ["-P", SERVER, "stdio", protocol], **options)


@contextlib.contextmanager
def http_server(protocol="stateless", port=0):
    command = [sys.executable, "-P", SERVER, "http", protocol, str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/mcp"
        finally:
            process.kill()


def listed(*names):
    return [{"name": name, "inputSchema": {"type": "object"}} for name in names]


def text(words):
    return {"content": [{"type": "text", "text": words}]}


class Scripted(Server):
    """A server with sessions. `results` answer the calls in order, and the last one again.

    Each is a result, a JSON-RPC `{"error": ...}`, or what a `Server` takes as an answer.
    """

    def __init__(self, *results):
        super().__init__()
        self.results, self.calls = list(results), []
        self.listing = {"tools": listed("pay")}
        self.sessions, self.session = 0, None
        self.unknown_session = Answer(b"", 404, {})
        self.answer(self._reply)

    def _reply(self, seen):
        asked = seen.json
        headers = {"content-type": "application/json"}
        if asked.get("method") == "initialize":
            self.sessions += 1
            self.session = headers["mcp-session-id"] = str(self.sessions)
            info = {"name": "scripted", "version": "1"}
            result = {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": info}
        elif seen.headers.get("mcp-session-id", "none") != self.session:
            return self.unknown_session
        elif "id" not in asked or "method" not in asked:
            return Answer(b"", 202, {})
        elif asked["method"] == "tools/list":
            result = self.listing
        else:
            self.calls.append(asked["params"])
            result = self.results.pop(0) if len(self.results) > 1 else self.results[0]
        if not isinstance(result, dict):
            return result
        body = result if "error" in result else {"result": result}
        return Answer({"jsonrpc": "2.0", "id": asked["id"], **body}, 200, headers)


def make_the_call(request):
    return request.run.context if request.messages[-1].role == "user" else "done"


def agent_with(*tools, **options):
    return Agent(FunctionModel(make_the_call), tools=tools, **options)


def calling(tool, /, **args):
    return AssistantMessage("", [ToolCall("1", tool, args)])


async def call(agent, tool, /, **args):
    return (await agent.run("go", context=calling(tool, **args))).messages[-2]


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.01)
