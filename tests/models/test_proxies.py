"""NO_PROXY means what it means to httpx2, which the providers' SDKs and the MCP client use."""

import httpx2
import pytest

from enfold import Agent, before_model
from enfold.mcp import MCPServerError, MCPTools
from enfold.models import post_json
from enfold.models._transport._proxies import proxy_for
from support.http_server import Answer, Server
from support.wire import model_for, reply

ENTRIES = (
    "* 10.0.0.0/8 10.1.2.3/8 10.1.2.3 10.1.2.3/32 10.1.2.3:8080 0.0.0.0/0 10.0.0.0/99 2.3 ::1 "
    "[::1] [::1]:8080 fd00::/8 [fd00::]/8 ::/0 example.test .example.test *.example.test "
    "*example.test EXAMPLE.test example.test:8080 example.test:443 example.test:x example.test/8 "
    "http://example.test https://example.test:443 all://*.example.test http://10.0.0.0/8 "
    "localhost [ , a.test,*"
)
HOSTS = (
    "10.1.2.3 11.1.2.3 [::1] [fd00::5] [fe80::1] example.test api.example.test badexample.test "
    "localhost app.localhost"
)


@pytest.mark.parametrize("entry", ENTRIES.split())
def test_an_entry_covers_what_it_does_in_httpx(monkeypatch, entry):
    monkeypatch.setenv("ALL_PROXY", "http://proxy.test")
    monkeypatch.setenv("NO_PROXY", f"other.test, {entry}")
    hosts = HOSTS.split()
    urls = [f"{s}://{h}{p}" for s in ("http", "https") for h in hosts for p in ("", ":8080")]
    with httpx2.Client(verify=False) as client:  # it only routes: nothing is sent
        direct = [u for u in urls if client._transport_for_url(httpx2.URL(u)) is client._transport]
    assert [url for url in urls if proxy_for(url) is None] == direct


@pytest.mark.anyio
@pytest.mark.parametrize(("no_proxy", "direct"), [("127.0.0.0/8", True), ("10.0.0.0/8", False)])
async def test_every_client_honours_a_range(server, monkeypatch, no_proxy, direct):
    @before_model
    async def moderate(state, run):
        await post_json(run, server.url, {})

    with Server() as proxy:
        for one in (server, proxy):
            one.answer(*[reply("openai-chat", "Hi")] * 2, Answer({}, 404))
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", no_proxy)
        model = model_for("openai-chat", server.url)
        await Agent(model, middleware=[moderate]).run("Hi")
        with pytest.raises(MCPServerError, match="404"):
            await Agent(model, tools=[MCPTools(server.url)]).run("Hi")
    used, unused = (server, proxy) if direct else (proxy, server)
    assert len(used.requests) >= 3
    assert not unused.requests
