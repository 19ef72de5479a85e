import pytest

from enfold import Agent, Run, tool
from enfold.stores import SQLiteStore
from enfold.testing import Cassette, ScriptedModel, call_tool
from enfold_middleware import HumanInTheLoop, TodoList

pytestmark = pytest.mark.anyio


@tool
async def add(item: str, run: Run, count: int = 1) -> str:
    await run.emit("adding")
    run.update(cart=[*run.state.get("cart", []), *[item] * count])
    return f"{run.caller} of {run.context}: {len(run.state['cart'])}"


def pay(run: Run) -> dict:
    return {"amount": run.interrupt("How much?", answer_type=int), "how": run.interrupt("How?")}


async def test_a_tool_gets_its_context_state_and_caller():
    outcome = await call_tool(
        add, {"item": "tea", "count": "2"}, context="shop", state={"cart": ["jam"]}, caller="ada"
    )
    assert outcome.text == "ada of shop: 3"
    assert (outcome.state["cart"], outcome.progress) == (["jam", "tea", "tea"], ["adding"])


async def test_wrong_arguments_give_the_result_that_a_model_would_get():
    assert (await call_tool(add, {"count": 1})).result.is_error


async def test_what_the_tool_raises_is_raised():
    async def broken(run: Run):
        raise KeyError("gone")

    with pytest.raises(KeyError):
        await call_tool(broken)


async def test_questions_are_answered_in_order():
    paused = await call_tool(pay, answers=[5])
    assert paused.result is None and paused.interrupts[0].payload == "How?"
    with pytest.raises(AssertionError, match="How"):
        _ = paused.text
    assert (await call_tool(pay, answers=[5, "cash"])).text == '{"amount":5,"how":"cash"}'
    with pytest.raises(AssertionError, match="spare"):
        await call_tool(pay, answers=[5, "cash", "spare"])


async def test_an_agent_lends_its_middleware_and_keeps_no_thread(tmp_path):
    middleware = [HumanInTheLoop([add]), TodoList()]
    store = SQLiteStore(tmp_path / "db")
    agent = Agent(
        ScriptedModel([]), tools=[add], middleware=middleware, output_type=int, store=store
    )
    assert (await call_tool(add, {"item": "tea"}, agent=agent)).interrupts
    approved = await call_tool(add, {"item": "tea"}, agent=agent, answers=[{"type": "approve"}])
    assert approved.state["cart"] == ["tea"]
    todos = [{"content": "Pay", "status": "pending"}]
    assert (await call_tool("write_todos", {"todos": todos}, agent=agent)).state["todos"] == todos
    assert await agent.threads.list() == []


async def test_calls_on_one_thread_share_its_state_across_a_restart(tmp_path):
    for count in 1, 2:
        agent = Agent(ScriptedModel([]), store=SQLiteStore(tmp_path / "db"))
        outcome = await call_tool(add, {"item": "tea"}, agent=agent, thread_id="t")
        assert outcome.state["cart"] == ["tea"] * count


async def test_a_cassette_gets_only_the_calls_that_the_tool_makes(tmp_path):
    async def translate(text: str, run: Run) -> str:
        return (await run.agent.model.ask(text)).text

    for record, script in (True, ["Hei"]), (False, []):
        with Cassette(tmp_path / "c.json", record=record):
            agent = Agent(ScriptedModel(script))
            assert (await call_tool(translate, {"text": "Hi"}, agent=agent)).text == "Hei"
