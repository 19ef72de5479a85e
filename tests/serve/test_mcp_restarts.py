"""A served agent recovers by itself when a real MCP server is restarted under it."""

import os
import signal
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from enfold import Agent, ToolCall
from enfold.mcp import MCPTools
from enfold.testing import FunctionModel
from support.mcp import http_server, stdio

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("both_servers")]


def ask_for_pid(request):
    last = request.messages[-1]
    return ToolCall(str(len(request.messages)), "pid") if last.role == "user" else last.text


def server_pid(client):
    response = client.post("/invoke", json={"input": "Which process?"})
    return int(response.raise_for_status().json()["output"]["content"])


@pytest.mark.parametrize("protocol", ["stateless", "sessions"])
def test_a_killed_program(serve, protocol, eventually, caplog):
    client = serve(Agent(FunctionModel(ask_for_pid), tools=[stdio(protocol)]))
    pids = [server_pid(client)]
    for _ in range(2):
        os.kill(pids[-1], signal.SIGKILL)
        eventually(lambda: caplog.text.count("Lost the MCP server") == len(pids))
        pids.append(server_pid(client))
    assert len(set(pids)) == 3


@pytest.mark.parametrize(
    "protocols", [("stateless", "stateless", "sessions"), ("sessions", "sessions", "stateless")]
)
def test_a_redeployed_http_server(serve, protocols):
    with ExitStack() as deployment:
        url = deployment.enter_context(http_server(protocols[0]))
        client = serve(Agent(FunctionModel(ask_for_pid), tools=[MCPTools(url)]))
        pids = [server_pid(client)]
        for protocol in protocols[1:]:
            deployment.close()
            deployment.enter_context(http_server(protocol, urlsplit(url).port))
            pids.append(server_pid(client))
    assert len(set(pids)) == 3
