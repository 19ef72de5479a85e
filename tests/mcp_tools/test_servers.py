import asyncio
import pickle
import subprocess
import sys

import anyio
import pytest

from enfold import File, Image, task_group, wrap_tool_call
from enfold.mcp import MCPServerError, MCPTools
from support.http_server import Answer, Server
from support.mcp import agent_with, call, http_server, slow_on_trio, stdio, until

pytestmark = pytest.mark.anyio


def is_gone(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True).stdout
    return state.strip()[:1] in (b"", b"Z")


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_tools_work_through_middleware(transport, url, tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "secret")
    seen = {}

    @wrap_tool_call
    async def watch(request):
        seen[request.tool_call.name] = request.tool
        yield request

    options = {"x_team": "blue"}
    tools = stdio(env=options) if transport == "stdio" else MCPTools(url, headers=options)
    async with agent_with(tools, middleware=[watch]) as agent:
        assert (await call(agent, "add", a=2, b=3)).content == "5"
        assert seen["add"].description == "Add two numbers."
        assert seen["add"].parameters["required"] == ["a", "b"]

        read = await call(agent, "files_read", run="x")
        assert read.content == ("Größe x", Image.from_bytes(b"png", "image/png"))
        assert (await call(agent, "setting", name="x_team")).text == "blue"
        assert (await call(agent, "setting", name="PRIVATE")).text == "unset"

        refused = await call(agent, "refuse")
        assert refused.is_error
        assert "Not today." in refused.text
        assert (await call(agent, "add", a="two")).is_error

        mark = tmp_path / "mark"
        async with task_group() as group:
            group.start_soon(lambda: call(agent, "hang", mark=str(mark)))
            await until(mark.exists)
            assert (await call(agent, "add", a=1, b=1)).text == "2"  # calls overlap
            group.cancel_scope.cancel()
        await until(lambda: mark.read_text() == "stopped")  # the server heard of it
        pids = (await call(agent, "spawn")).text.split() if transport == "stdio" else []
        assert not any(map(is_gone, pids))
    await until(lambda: all(map(is_gone, pids)))


@pytest.mark.parametrize(
    "anyio_backend", ["asyncio", pytest.param("trio", marks=pytest.mark.slow)], indirect=True
)
async def test_a_dead_program_is_restarted_even_if_its_child_holds_the_pipes():
    async with agent_with(stdio()) as agent:
        pids = (await call(agent, "spawn")).text.split()
        with pytest.raises(MCPServerError, match=r"has stopped.*'die' is unknown"):
            await call(agent, "die")
        await until(lambda: all(map(is_gone, pids)))
        assert (await call(agent, "pid")).text not in pids


@pytest.mark.parametrize(
    "anyio_backend", ["trio", pytest.param("asyncio", marks=pytest.mark.slow)], indirect=True
)
async def test_a_dead_http_server_fails_the_run_and_not_the_block():
    with http_server() as url:
        async with agent_with(MCPTools(url)) as agent:
            with pytest.raises(MCPServerError, match="has stopped"):
                await call(agent, "die")
            with pytest.raises(MCPServerError, match=r"Cannot connect|has stopped"):
                await call(agent, "refuse")
        with pytest.raises(MCPServerError, match=r"Cannot connect to the MCP server 127\.0\.0\.1"):
            await call(agent_with(MCPTools(f"{url}?key=secret")), "add")


async def test_a_cancelled_block_leaves_no_process(anyio_backend_name):
    pids = []

    async def use():
        async with agent_with(stdio()) as agent:
            pids.extend((await call(agent, "spawn")).text.split())
            await anyio.sleep_forever()

    if anyio_backend_name == "asyncio":
        task = asyncio.create_task(use())
        await until(lambda: pids)
        while not task.done():  # again and again, to hit the shutdown too
            task.cancel()
            await anyio.sleep(0.005)
        assert task.cancelled()
    else:
        async with task_group() as group:
            group.start_soon(use)
            await until(lambda: pids)
            group.cancel_scope.cancel()
    assert is_gone(pids[0])
    await until(lambda: is_gone(pids[1]))


@pytest.mark.slow
async def test_a_program_that_never_answers_is_killed(tmp_path):
    tools = MCPTools("sh", ["-c", "echo $$ > pid; exec sleep 100"], cwd=tmp_path, connect_timeout=1)
    with pytest.raises(MCPServerError, match="no answer in 1 s"):
        await call(agent_with(tools), "add")
    assert is_gone((tmp_path / "pid").read_text().strip())


@pytest.mark.parametrize(
    ("program", "message"),
    [("python server.py", "no such program; its arguments go"), ("false", "stderr")],
)
async def test_a_program_that_does_not_start(program, message):
    with pytest.raises(MCPServerError, match=message):
        await call(agent_with(MCPTools(program)), "add")


async def test_a_refused_connection_names_the_status():
    with Server() as server:
        server.answer(Answer(b"Who are you?", 401, {"content-type": "text/plain"}))
        with pytest.raises(MCPServerError, match="HTTP 401"):
            await call(agent_with(MCPTools(server.url)), "add")


async def test_a_pickled_agent_connects_for_one_run_and_picks_tools(url):
    tools = [MCPTools(url, include=["add"], prefix=prefix) for prefix in ("a_", "b_")]
    agent = pickle.loads(pickle.dumps(agent_with(*tools)))
    assert (await call(agent, "b_add", a=1, b=2)).text == "3"
    assert "The tools are: a_add, b_add." in (await call(agent, "refuse")).text


async def test_an_unknown_include_is_refused(url):
    with pytest.raises(MCPServerError, match=r"no tool 'sum'.*It has: add"):
        await call(agent_with(MCPTools(url, include=["sum"])), "add")


async def test_an_error_in_the_block_comes_out_as_it_is(url):
    with pytest.raises(KeyError):
        async with agent_with(MCPTools(url)):
            raise KeyError


def test_options_for_the_other_transport_are_refused():
    with pytest.raises(ValueError, match="are for a program"):
        MCPTools("http://127.0.0.1/mcp", env={"A": "b"})
    with pytest.raises(ValueError, match="starts with http"):
        MCPTools("localhost/mcp", headers={"A": "b"})
    with pytest.raises(TypeError, match="list of arguments"):
        MCPTools("python", "server.py")


ODD_SERVER = """
from typing import Annotated
from mcp.server.mcpserver import MCPServer
from pydantic import Field

server = MCPServer("odd", log_level="CRITICAL")

@server.tool()
def greet(name: Annotated[str, Field(pattern=r"^\\p{L}+$")]) -> str:
    return name

@server.tool()
def count(n: Annotated[int, Field(json_schema_extra={"maximum": 9})]) -> int:
    return n

server.run()
"""


@slow_on_trio
async def test_schemas_are_enforced_and_one_that_cannot_be_is_left_to_its_server(caplog):
    async with agent_with(MCPTools(sys.executable, ["-c", ODD_SERVER])) as agent:
        assert "count was not run: $.n" in (await call(agent, "count", n=10)).text
        assert (await call(agent, "greet", name="Zoë")).text == "Zoë"
        assert (await call(agent, "greet", name="1")).is_error
    assert caplog.text.count("the tool greet cannot be used") == 1


async def test_a_binary_resource_becomes_a_file(url):
    result = await call(agent_with(MCPTools(url)), "report")
    assert result.content == (File(b"%PDF", "application/pdf", "q 1.pdf"),)


@slow_on_trio
async def test_a_large_result_arrives_once(url):
    assert (await call(agent_with(MCPTools(url)), "large", size=3 * 2**20)).text == "x" * 3 * 2**20
