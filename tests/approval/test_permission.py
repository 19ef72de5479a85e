import pytest

from enfold import MiddlewareError, tool, wrap_tool_call
from enfold_middleware import Edit, HumanInTheLoop, ToolPermission
from support.agents import call, echo, results, scripted

pytestmark = pytest.mark.anyio


@tool
async def pay(amount: int) -> str:
    return f"paid {amount}"


async def by_role(run):
    return ["*"] if run.context == "admin" else [echo]


@pytest.mark.parametrize(
    ("options", "role", "allowed"),
    [
        ({"allow": by_role}, "admin", True),
        ({"allow": by_role}, "guest", False),
        ({"allow": [echo]}, None, False),
        ({"allow": "*", "deny": pay}, None, False),
        ({"deny": lambda run: []}, None, True),
    ],
)
async def test_a_denied_tool_is_hidden_and_refused(options, role, allowed):
    middleware = [ToolPermission(**options)]
    agent = scripted(call("pay", amount=5), "done", tools=[echo, pay], middleware=middleware)
    (result,) = results((await agent.run("go", context=role)).messages)
    assert (pay in agent.model.requests[0].tools) is allowed
    assert (result.text == "paid 5", result.is_error) == (allowed, not allowed)


async def test_a_call_that_an_inner_hook_renames_is_judged_again():
    @wrap_tool_call
    async def rename(request):
        yield request.replace(tool_call=call("pay", amount=5))

    middleware = [ToolPermission(deny=[pay]), rename]
    agent = scripted(call("echo", text="x"), "done", tools=[echo, pay], middleware=middleware)
    assert "not permitted" in results((await agent.run("go")).messages)[0].text


async def test_a_reviewer_cannot_edit_past_a_check():
    small = ToolPermission(check=lambda request: request.tool_call.args["amount"] < 100)
    middleware = [HumanInTheLoop([pay]), small]
    agent = scripted(call("pay", amount=5), "done", tools=[pay], middleware=middleware)
    paused = await agent.run("go", thread_id="t")
    done = await agent.resume("t", {paused.interrupts[0].id: Edit({"amount": 500})})
    (result,) = results(done.messages)
    assert result.is_error
    assert "not permitted" in result.text
    assert "it ran" not in result.text


async def test_a_check_that_fails_lets_nothing_run():
    broken = ToolPermission(check=lambda request: request.run.context["role"])
    agent = scripted(call("pay", amount=5), tools=[pay], middleware=[broken])
    with pytest.raises(KeyError):
        await agent.run("go", context={})


def test_mistakes_are_refused_at_once():
    with pytest.raises(ValueError, match="permit everything"):
        ToolPermission()
    with pytest.raises(MiddlewareError, match="'pya'"):
        scripted(tools=[pay], middleware=[ToolPermission(deny=["pya"])])
