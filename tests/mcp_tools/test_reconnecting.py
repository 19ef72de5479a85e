"""Lost sessions, gateways, authorization, and tools that change."""

import sys
from itertools import pairwise

import anyio
import httpx2
import pytest
from mcp.client.oauth import BearerAuth

from enfold import Agent, ToolCall, task_group
from enfold.mcp import MCPServerError, MCPTools, _session
from enfold.testing import FunctionModel, ScriptedModel
from enfold_middleware import HumanInTheLoop, ToolRetry
from support.http_server import CUT, Answer, sse
from support.mcp import agent_with, call, calling, listed, slow_on_trio, stdio, text, until

pytestmark = pytest.mark.anyio

PAGE = {"content-type": "text/html"}


def rpc_error(status, message, code=-32000):
    error = {"code": code, "message": message}
    return Answer({"jsonrpc": "2.0", "id": None, "error": error}, status)


@pytest.mark.parametrize(
    "refusal",
    [
        Answer(b"", 404, {}),
        rpc_error(404, "Session not found", -32001),
        rpc_error(400, "Bad Request: No valid session ID provided"),
        rpc_error(400, "Bad Request: Server not initialized"),
        Answer(b"Unauthorized: Session not found", 401, {}),
    ],
)
@slow_on_trio
async def test_calls_in_a_lost_session_run_once_in_one_new_session(server, refusal):
    async def pay():
        assert (await call(agent, "pay")).text == "paid"

    async with agent_with(MCPTools(server.url)) as agent:
        server.session, server.unknown_session = None, refusal
        async with task_group() as group:
            for _ in range(5):
                group.start_soon(pay)
    assert (server.sessions, len(server.calls)) == (2, 5)


async def test_a_server_that_knows_no_session_is_not_asked_for_ever(server):
    server.results = [Answer(b"", 404, {})]
    with pytest.raises(MCPServerError, match="'pay' was not run"):
        await call(agent_with(MCPTools(server.url)), "pay")
    assert len(server.calls) == 2


@pytest.mark.parametrize(
    "answer",
    [
        CUT,
        sse(CUT),
        *(Answer(b"<h1>Sorry</h1>", status, PAGE) for status in (200, 500, 502, 503, 504)),
        rpc_error(502, "The session's upstream is gone"),
    ],
)
@slow_on_trio
async def test_a_call_whose_outcome_is_unknown_is_never_repeated(server, answer):
    server.results = [answer, answer, text("paid")]
    async with agent_with(MCPTools(server.url)) as agent:
        with pytest.raises(MCPServerError, match="outcome of 'pay' is unknown"):
            await call(agent, "pay")
        retry = ToolRetry(retry_on=MCPServerError, initial_delay=0)
        result = await agent.run("go", context=calling("pay"), middleware=[retry])
        assert "after 1 attempt" in result.messages[-2].text
        assert (await call(agent, "pay")).text == "paid"
    assert (server.sessions, len(server.calls)) == (1, 3)


@pytest.mark.parametrize("answer", [Answer(b"", 403, {}), rpc_error(401, "Token expired")])
@slow_on_trio
async def test_a_refused_key_is_a_server_error(server, answer):
    server.results = [answer]
    with pytest.raises(MCPServerError, match=f"HTTP {answer.status}, so 'pay' was not run"):
        await call(agent_with(MCPTools(server.url)), "pay")


async def test_the_servers_own_refusal_goes_to_the_model_whatever_its_status(server):
    server.results = [rpc_error(400, "amount is required", -32602)]
    assert "amount is required" in (await call(agent_with(MCPTools(server.url)), "pay")).text


async def test_a_token_is_renewed_and_a_refused_one_is_a_server_error(server):
    tokens = ["first"]

    async def token():
        return tokens[-1]

    async def renew(refused):
        tokens.append("second")

    expired = Answer(b"", 401, {"www-authenticate": 'Bearer error="invalid_token"'})
    server.results = [expired, text("paid"), expired]
    auth = BearerAuth(token, on_unauthorized=renew)
    async with agent_with(MCPTools(server.url, auth=auth)) as agent:
        assert (await call(agent, "pay")).text == "paid"
        assert server.requests[-1].headers["authorization"] == "Bearer second"
        with pytest.raises(MCPServerError, match="could not authorize 'pay'"):
            await call(agent, "pay")


async def test_any_auth_of_the_http_library_works(url):
    agent = agent_with(MCPTools(url, auth=httpx2.BasicAuth("a", "b")))
    assert (await call(agent, "setting", name="authorization")).text == "Basic YTpi"
    with pytest.raises(TypeError, match="BearerAuth"):
        MCPTools(url, auth="token")


# It exits at anything but the handshake, as some older servers do, and after listing its tools.
SHORT_LIVED = """
import json, sys, time
for line in sys.stdin:
    asked = json.loads(line)
    if "id" not in asked:
        continue
    info = {"name": "s", "version": "1"}
    result = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": info},
        "tools/list": {"tools": []},
    }.get(asked["method"]) or sys.exit()
    print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": result}), flush=True)
    if "tools" in result:
        print(time.monotonic(), file=open("starts", "a"))
        break
"""


@slow_on_trio
async def test_a_program_that_keeps_dying_is_restarted_ever_more_slowly(tmp_path):
    starts = tmp_path / "starts"
    async with agent_with(MCPTools(sys.executable, ["-Sc", SHORT_LIVED], cwd=tmp_path)):
        await until(lambda: starts.exists() and len(starts.read_text().split()) >= 5)
    gaps = [b - a for a, b in pairwise(map(float, starts.read_text().split()))]
    assert all(gap > 0.04 * 2**n for n, gap in enumerate(gaps))


async def offered(agent):
    model = FunctionModel(lambda request: " ".join(tool.name for tool in request.tools))
    return (await agent.replace(model=model).run("Which?")).output.split()


async def redeploy(server, agent, *names):
    server.session, server.listing = None, {"tools": listed(*names)}
    await call(agent, "pay")


async def test_a_new_session_brings_the_new_tools(server):
    server.listing = {"tools": listed("pay", "old")}
    async with agent_with(MCPTools(server.url)) as agent:
        await redeploy(server, agent, "pay", "new")
        assert await offered(agent) == ["pay", "new"]


async def test_tools_that_change_unannounced_are_found(server, monkeypatch):
    monkeypatch.setattr(_session, "RELIST_EVERY", 0.01)
    async with agent_with(
        MCPTools(server.url, include=["pay"]), MCPTools(server.url, prefix="b_")
    ) as agent:
        server.listing = {"tools": listed("pay", "new")}
        with anyio.fail_after(30):
            while await offered(agent) != ["pay", "b_pay", "b_new"]:
                await anyio.sleep(0.01)


@slow_on_trio
async def test_a_change_neither_gets_around_an_approval_nor_fails_the_runs(server, caplog):
    server.listing = {"tools": listed("pay", "delete")}
    approval = HumanInTheLoop({"delete": True})
    async with agent_with(MCPTools(server.url), middleware=[approval]) as agent:
        await redeploy(server, agent, "pay", "remove")
        assert await offered(agent) == ["pay", "delete"]
    assert "Changed tools do not fit" in caplog.text


@pytest.mark.parametrize(
    "protocol", ["stateless", pytest.param("sessions", marks=pytest.mark.slow)]
)
@slow_on_trio
async def test_a_tool_that_a_call_unlocks_is_there_in_the_same_run(protocol):
    calls = [ToolCall("1", "add", {"a": 1, "b": 1}), ToolCall("2", "unlock", {"name": "secret"})]
    model = ScriptedModel([*calls, ToolCall("3", "secret"), "done"])
    result = await Agent(model, tools=[stdio(protocol)]).run("go")
    assert result.messages[-2].text == "found"


@slow_on_trio
async def test_odd_listings(server):
    server.listing = {"tools": listed("a.b", "a_b", "a_b", "c.d"), "nextCursor": "always"}
    async with agent_with(MCPTools(server.url)) as agent:
        dotted, *others = await offered(agent)
        assert others == ["a_b", "c_d"]
        await call(agent, dotted)
    assert server.calls[0]["name"] == "a.b"


@slow_on_trio
async def test_sloppy_schemas_cost_no_tool(server):
    nulls = {"type": "object", "properties": None, "required": None}
    server.listing["tools"] += [
        {"name": "a"},
        {"name": "b", "inputSchema": {}},
        {"name": "c", "inputSchema": nulls, "outputSchema": {"type": "array"}},
    ]
    async with agent_with(MCPTools(server.url)) as agent:
        assert [(await call(agent, name)).text for name in "abc"] == ["paid"] * 3


async def test_a_redirect_within_the_server_is_followed(url_with_sessions):
    assert (await call(agent_with(MCPTools(f"{url_with_sessions}/")), "add", a=1, b=2)).text == "3"
