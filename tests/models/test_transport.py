"""One contract for both transports: asyncio gets aiohttp's and trio gets httpx2's."""

import asyncio
import gc
import gzip
import os
import socket
import ssl
import threading
import time
from contextlib import aclosing, suppress

import anyio
import pytest
import trustme
from anyio.abc import SocketAttribute

from enfold.errors import TransportError
from enfold.models._transport import open_transport
from support.http_server import CUT, HANG, Answer, Server

pytestmark = pytest.mark.anyio


@pytest.fixture
def back_end(anyio_backend):
    from enfold.models._transport import _aiohttp, _httpx

    return _httpx if anyio_backend == "trio" else _aiohttp


@pytest.fixture
def secure(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with Server(context) as server:
        server.answer(Answer(b"secret"))
        yield server


async def fetch(transport, url, body=b"{}", timeout=20):
    async with aclosing(await transport.post(url, {"x-name": "v"}, body, timeout, 20)) as response:
        data = b""
        while chunk := await response.receive():
            data += chunk
        return response, data


async def fetch_once(url, **options):
    async with aclosing(open_transport(url)) as transport:
        return await fetch(transport, url, **options)


async def settles_at(server, count):
    return await anyio.to_thread.run_sync(server.wait_until_open, count)


async def test_a_round_trip(server, back_end):
    server.answer(Answer(gzip.compress(b"tea"), 418, {"X-Why": "pot", "Content-Encoding": "gzip"}))
    body = b"x" * 3_000_000
    async with aclosing(open_transport(server.url)) as transport:
        assert type(transport).__module__ == back_end.__name__
        response, data = await fetch(transport, f"{server.url}/a%3A0%2Fb?c=d", body)
    assert (response.status, response.headers["x-why"], data) == (418, "pot", b"tea")
    [seen] = server.requests
    assert (seen.path, seen.headers["x-name"], seen.data) == ("/a%3A0%2Fb?c=d", "v", body)
    assert seen.headers["host"] == server.url.removeprefix("http://")


async def test_a_damaged_compressed_body_is_an_error(server):
    server.answer(Answer(b"not gzip", headers={"content-encoding": "gzip"}))
    with pytest.raises(TransportError, match="failed"):
        await fetch_once(server.url)


@pytest.mark.parametrize("anyio_backend", ["trio"])  # aiohttp may report the broken pipe
async def test_an_answer_that_comes_before_the_request_is_all_sent():
    def refuse():
        with listener.accept()[0] as connection:
            connection.recv(1)
            connection.sendall(b"HTTP/1.1 413 Too Large\r\ncontent-length: 0\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(20)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.to_thread.run_sync, refuse)
            response, _ = await fetch_once(url, body=b"x" * 20_000_000)
    assert response.status == 413


async def test_no_redirects_and_no_cookies(server):
    server.answer(Answer(b"", 307, {"location": "/else", "set-cookie": "a=b"}))
    async with aclosing(open_transport(server.url)) as transport:
        for _ in range(2):
            assert (await fetch(transport, server.url))[0].status == 307
    assert [(seen.path, seen.headers.get("cookie")) for seen in server.requests] == [
        ("/", None)
    ] * 2


async def test_a_connection_is_reused_and_then_closed(server):
    server.answer(Answer((b"a", b"b")))
    async with aclosing(open_transport(server.url)) as transport:
        for _ in range(5):
            assert (await fetch(transport, server.url))[1] == b"ab"
    assert server.connections == 1
    assert await settles_at(server, 0)


async def test_a_connection_that_the_server_closed_is_replaced(server):
    server.answer(Answer(b"ok"))
    async with aclosing(open_transport(server.url)) as transport:
        await fetch(transport, server.url)
        server.drop_connections()
        assert await settles_at(server, 0)
        await anyio.wait_all_tasks_blocked()
        assert (await fetch(transport, server.url))[1] == b"ok"


@pytest.mark.parametrize("headers", [{"server": "llama.cpp"}, {"connection": "close"}])
async def test_a_connection_that_the_server_will_close_is_not_reused(server, headers):
    server.answer(Answer((b"a", b"b"), headers=headers))
    async with aclosing(open_transport(server.url)) as transport:
        for _ in range(20):
            assert (await fetch(transport, server.url))[1] == b"ab"
    assert server.connections == 20


async def test_an_idle_connection_is_evicted(server, back_end, monkeypatch):
    monkeypatch.setattr(back_end, "IDLE_SECONDS", 0.01)
    server.answer(Answer(b"ok"))
    async with aclosing(open_transport(server.url)) as transport:
        await fetch(transport, server.url)
        await anyio.sleep(0.03)
        await fetch(transport, server.url)
    assert server.connections == 2


@pytest.mark.parametrize("cap", [4, 40])
async def test_requests_overlap_up_to_the_cap(server, back_end, monkeypatch, cap):
    monkeypatch.setattr(back_end, "MAX_CONNECTIONS", cap)
    monkeypatch.setattr(back_end, "MAX_CONNECTING", 2)
    together = threading.Barrier(cap, timeout=20)
    server.answer(Answer((together.wait, b"ok")))
    async with (
        aclosing(open_transport(server.url)) as transport,
        anyio.create_task_group() as group,
    ):
        for _ in range(40):
            group.start_soon(fetch, transport, server.url)
    assert (len(server.requests), server.connections) == (40, cap)


async def test_only_so_many_connections_are_opened_at_once(back_end, monkeypatch):
    """The listener never answers a handshake, so each connection stays in the making."""
    monkeypatch.setattr(back_end, "MAX_CONNECTING", 2)
    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listeners:
        listener = listeners.listeners[0]
        url = f"https://127.0.0.1:{listener.extra(SocketAttribute.local_port)}"
        async with aclosing(open_transport(url)) as transport, anyio.create_task_group() as group:

            async def fail():
                with pytest.raises(TransportError):
                    await fetch(transport, url)

            for _ in range(6):
                group.start_soon(fail)
            for _ in range(3):  # each failure makes room for another attempt
                with anyio.fail_after(20):
                    pair = [await listener.accept(), await listener.accept()]
                with pytest.raises(TimeoutError), anyio.fail_after(0.05):
                    await listener.accept()
                for connection in pair:
                    await connection.aclose()


@pytest.mark.parametrize("size", [2**20, 3 * 2**20])
async def test_a_large_body_arrives_whole_and_without_a_warning(server, size):
    server.answer(Answer(b"ok"))
    async with aclosing(open_transport(server.url)) as transport:
        await fetch(transport, server.url, b"x" * size)
    assert server.requests[0].data == b"x" * size


@pytest.mark.parametrize("answer", [CUT, Answer((b"half", CUT))], ids=["head", "body"])
async def test_a_lost_connection_is_an_error_and_is_not_retried(server, answer):
    server.answer(answer)
    with pytest.raises(TransportError) as caught:
        await fetch_once(server.url)
    assert caught.value.retryable
    assert caught.value.__context__ is None
    assert len(server.requests) == 1


async def test_a_refused_connection():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        with pytest.raises(TransportError, match="failed"):
            await fetch_once(f"http://127.0.0.1:{bound.getsockname()[1]}")


@pytest.mark.parametrize("answer", [HANG, Answer((b"half", HANG))], ids=["head", "body"])
async def test_silence_times_out(server, answer):
    server.answer(answer)
    with pytest.raises(TransportError, match="timed out"):
        await fetch_once(server.url, timeout=0.05)


@pytest.mark.slow
async def test_the_timeout_counts_only_the_servers_silences(server):
    read_on = threading.Event()
    steady = (b"b", lambda: time.sleep(0.25)) * 10
    server.answer(Answer((b"a", lambda: read_on.wait(20), *steady, HANG)))
    async with (
        aclosing(open_transport(server.url)) as transport,
        aclosing(await transport.post(server.url, {}, b"{}", 2, 20)) as response,
    ):
        data = await response.receive()
        await anyio.sleep(2.1)
        read_on.set()
        with pytest.raises(TransportError, match="timed out"):
            while True:
                data += await response.receive()
    assert data == b"a" + b"b" * 10


async def test_a_server_that_does_not_read_times_out():
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        async with aclosing(open_transport(url)) as transport:
            with pytest.raises(TransportError, match="timed out"):
                await transport.post(url, {}, b"x" * 20_000_000, 0.05, 0.2)
    await anyio.sleep(0.05)


@pytest.mark.parametrize("answer", [HANG, Answer((b"half", HANG))], ids=["head", "body"])
async def test_cancelling_drops_the_connection(server, answer, back_end, monkeypatch):
    monkeypatch.setattr(back_end, "MAX_CONNECTIONS", 1)
    server.answer(answer, Answer(b"ok"))
    async with aclosing(open_transport(server.url)) as transport:
        async with anyio.create_task_group() as group:
            group.start_soon(fetch, transport, server.url)
            await anyio.to_thread.run_sync(server.hanging.wait, 20)
            group.cancel_scope.cancel()
        assert await settles_at(server, 0)
        assert (await fetch(transport, server.url))[1] == b"ok"


def test_a_native_cancellation_drops_the_connection(server):
    async def main():
        task = asyncio.create_task(fetch_once(server.url))
        await asyncio.to_thread(server.hanging.wait, 20)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert asyncio.all_tasks() == {asyncio.current_task()}

    server.answer(Answer((b"half", HANG)))
    asyncio.run(main())
    assert server.wait_until_open(0)


@pytest.mark.parametrize("encoding", [{}, {"content-encoding": "gzip"}], ids=["plain", "gzip"])
async def test_leaving_a_body_unread_drops_the_connection(server, encoding):
    server.answer(Answer((gzip.compress(b"first") if encoding else b"first", HANG), 200, encoding))
    async with aclosing(open_transport(server.url)) as transport:
        async with aclosing(await transport.post(server.url, {}, b"{}", 20, 20)) as response:
            assert await response.receive() == b"first"
        del response
        gc.collect()  # trio warns of an unfinished generator
        assert await settles_at(server, 0)


async def test_tls_is_verified(secure, monkeypatch):
    assert (await fetch_once(secure.url))[1] == b"secret"
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(TransportError, match="CERTIFICATE_VERIFY_FAILED"):
        await fetch_once(secure.url)


async def test_without_the_variables_the_systems_store_is_trusted(secure, monkeypatch):
    import httpcore2

    from enfold.models._transport import _tls_context

    system = ssl.create_default_context()  # which has the test's authority in it
    monkeypatch.setattr(httpcore2, "default_ssl_context", lambda: system)
    monkeypatch.delenv("SSL_CERT_FILE")
    monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    _tls_context.cache_clear()
    try:
        assert (await fetch_once(secure.url))[1] == b"secret"
    finally:
        _tls_context.cache_clear()


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="It finds the socket through /proc.")
async def test_a_silent_connection_is_probed(server):
    server.answer(Answer(b"a"))
    options = []
    async with aclosing(open_transport(server.url)) as transport:
        await fetch(transport, server.url)
        for fd in os.listdir("/proc/self/fd"):
            with suppress(OSError), socket.fromfd(int(fd), socket.AF_INET, socket.SOCK_STREAM) as s:
                if s.getpeername() == server.server_address:
                    options.append(s.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))
                    options.append(s.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE))
    assert options == [1, 60]


async def test_proxy_variables(server, monkeypatch):
    server.answer(Answer(b"direct"))
    with Server() as proxy:
        proxy.answer(Answer(b"proxied"))
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("//", "//me:pw@"))
        assert (await fetch_once(f"{server.url}/v1"))[1] == b"proxied"
        assert proxy.requests[0].path == f"{server.url}/v1"
        assert proxy.requests[0].headers["proxy-authorization"] == "Basic bWU6cHc="
        monkeypatch.setenv("NO_PROXY", "example.invalid,127.0.0.1")
        assert (await fetch_once(server.url))[1] == b"direct"


async def test_https_through_a_proxy(secure, server, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", server.url.replace("//", "//me:hunter2@"))
    with pytest.raises(TransportError) as caught:
        await fetch_once(secure.url)
    assert "hunter2" not in repr(caught.value)
    server.tunnel_to = secure
    assert (await fetch_once(secure.url))[1] == b"secret"
    assert [seen.path for seen in server.requests] == [secure.url.removeprefix("https://")] * 2


async def test_a_socks_proxy_is_refused_with_the_remedy(server, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", server.url.replace("http", "socks5"))
    with pytest.raises(TransportError, match="NO_PROXY"):
        await fetch_once(server.url)


@pytest.mark.parametrize(
    "proxy", ["me:hunter2@127.0.0.1:x", "me:x/hunter2@127.0.0.1", "me:1#hunter2@127.0.0.1", "[::1"]
)
async def test_an_unreadable_proxy_is_refused_without_its_password(monkeypatch, proxy):
    monkeypatch.setenv("HTTP_PROXY", f"http://{proxy}")
    with pytest.raises(TransportError, match="HTTP_PROXY") as caught:
        open_transport("http://127.0.0.1")
    assert "hunter2" not in repr(caught.value)
    assert (caught.value.retryable, caught.value.__context__) == (False, None)
