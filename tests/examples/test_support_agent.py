import io
import re

import pytest

from enfold.testing import FunctionModel, ScriptedModel
from support.agents import assert_valid, call, results

pytestmark = pytest.mark.anyio

CARD = "4111 1111 1111 1111"


@pytest.fixture
def chat(example, tmp_path, monkeypatch):
    """Start the program anew, on the same database, and type some lines."""
    monkeypatch.setenv("ENFOLD_SECRET_KEY", "secret")
    names = example("support_agent.py")

    async def chat(model, *lines):
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        agent, shop = names["build_agent"](model, tmp_path / "support.db"), names["Shop"]()
        await names["chat"](agent, "t", shop)
        return agent, shop

    return chat


@pytest.mark.parametrize("answer", ["y", "n"])
async def test_a_refund_waits_for_approval_across_a_restart(chat, tmp_path, capsys, answer):
    seen = []

    def clerk(request):
        seen.extend(map(repr, request.messages))
        address = re.search(r"I am (\S+) ", request.messages[0].text)[1]
        match results(request.messages):
            case []:
                return call("find_orders", email=address)
            case [orders]:
                return call("refund", order_id=re.search(r"A-\d+", orders.text)[0])
            case [_, outcome]:
                return f"{address}: {outcome.text}"

    model = FunctionModel(clerk)
    agent, shop = await chat(model, f"I am ada@example.com and paid with {CARD}. Refund me.")
    assert ((await agent.threads.get("t")).status, shop.refunded) == ("paused", set())

    agent, shop = await chat(model, answer)
    assert shop.refunded == ({"A-1001"} if answer == "y" else set())
    said = "Refunded $39" if answer == "y" else "A person declined"
    assert f"ada@example.com: {said}" in capsys.readouterr().out
    assert not any("ada@example.com" in text or CARD in text for text in seen)
    assert CARD.encode() not in b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert_valid(await agent.history("t"))


async def test_a_long_conversation_is_summarized(chat):
    model = FunctionModel(lambda request: "Yes." if request.purpose == "reply" else "The gist.")
    agent, _ = await chat(model, *(f"Question {n}?" for n in range(20)))
    history = await agent.history("t")
    assert len(history) < 30
    assert any("The gist." in message.text for message in history)


async def test_a_model_that_goes_in_circles_is_stopped(chat, capsys):
    model = ScriptedModel([call("find_orders", email="x")] * 20)
    await chat(model, "Hello")
    assert len(model.requests) == 8
    assert "limit of 8 model call" in capsys.readouterr().out


@pytest.mark.real_model
@pytest.mark.timeout(900)
def test_the_script_runs_on_the_embedded_model(example, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ENFOLD_SECRET_KEY", "secret")
    monkeypatch.setattr("sys.stdin", io.StringIO("Refund the order A-1002.\ny\n"))
    example("support_agent.py", "--database", tmp_path / "support.db")
    assert re.match(r"> \w", capsys.readouterr().out)
    assert b"Refund the order A-1002." in (tmp_path / "support.db").read_bytes()
