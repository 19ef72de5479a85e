"""How the frames of an event stream reach a server's `send`, however slow or broken that is."""

import random

import anyio
import pytest

from enfold.serve import _outbox
from enfold.serve._responses import SSEResponse

pytestmark = pytest.mark.anyio


async def respond(produce, send_body):
    async def send(message):
        if message["type"] == "http.response.body":
            await send_body(message["body"], message.get("more_body", False))

    with anyio.fail_after(20):
        await SSEResponse(produce)({"type": "http"}, anyio.sleep_forever, send)


@pytest.mark.parametrize("seed", range(4))
async def test_frames_go_out_in_order_and_one_send_at_a_time(seed, monkeypatch):
    monkeypatch.setattr(_outbox, "PING_SECONDS", 0.003)
    dice, frames = random.Random(seed), [b"%d," % number for number in range(120)]
    begun, sent = [], []

    async def produce(write):
        for frame in frames:
            await write(frame)
            if dice.random() < 0.5:
                await anyio.sleep(0.002)

    async def send(body, has_more):
        begun.append(has_more)
        await anyio.sleep(dice.choice([0, 0, 0.004]))
        sent.append(body)
        assert len(begun) == len(sent)

    await respond(produce, send)
    assert b"".join(sent).replace(b": ping\n\n", b"") == b"".join(frames)
    assert begun == [True] * (len(begun) - 1) + [False]


async def test_a_burst_is_joined_and_no_frame_waits_for_the_next(monkeypatch):
    monkeypatch.setattr(_outbox, "BURST_SECONDS", 60)
    sent = []

    async def produce(write):
        for _ in range(10):
            await write(b"x")
        await anyio.wait_all_tasks_blocked()
        assert b"".join(sent) == b"x" * 10
        await write(b"y")

    async def send(body, has_more):
        sent.append(body)

    await respond(produce, send)
    assert len(sent) <= 3 and sent[-1] == b"y"


async def test_a_burst_is_joined_however_long_a_send_takes(monkeypatch):
    monkeypatch.setattr(_outbox, "BURST_SECONDS", 0.01)
    sent = []

    async def produce(write):
        for _ in range(40):
            await write(b"x")

    async def send(body, has_more):
        await anyio.sleep(0.02)
        sent.append(body)

    await respond(produce, send)
    assert b"".join(sent) == b"x" * 40 and len(sent) < 10


@pytest.mark.parametrize("gap", [0, 0.002])
async def test_an_error_of_a_send_goes_to_the_server_and_not_to_the_producer(gap, caplog):
    sent = []

    async def produce(write):
        for _ in range(100):
            await write(b"x")
            await anyio.sleep(gap)

    async def send(body, has_more):
        sent.append(body)
        if len(sent) == 1:
            raise ValueError("The response is too long.")

    with pytest.raises(ValueError, match="too long"):
        await respond(produce, send)
    assert (len(sent), caplog.records) == (1, [])


@pytest.mark.parametrize("gap", [0, 0.002])
@pytest.mark.parametrize("client", ["stalls", "leaves"])
async def test_a_send_that_hangs_or_fails_ends_the_producer(gap, client, monkeypatch, caplog):
    monkeypatch.setattr(_outbox, "STALL_SECONDS", 0.05)
    sent, ended = [], []

    async def produce(write):
        try:
            while True:
                await write(b"x")
                await anyio.sleep(gap)
        finally:
            ended.append(True)

    async def send(body, has_more):
        sent.append(body)
        if len(sent) >= 3:
            if client == "leaves":
                raise ConnectionResetError
            await anyio.sleep_forever()

    await respond(produce, send)
    assert (len(sent), ended, caplog.records) == (3, [True], [])
