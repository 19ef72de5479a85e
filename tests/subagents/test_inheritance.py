"""A run's controls and observers cover its subagents."""

import pytest

from enfold import (
    Agent,
    AssistantMessage,
    Middleware,
    MiddlewareError,
    ResumeError,
    Run,
    Toolset,
    before_model,
    tool,
    transform_input,
    with_middleware,
    wrap_model_call,
)
from enfold.testing import FunctionModel
from enfold_middleware import (
    PII,
    Approve,
    HumanInTheLoop,
    ModelCallLimit,
    Reject,
    SubAgents,
    ToolPermission,
    When,
)
from support.agents import call, results, scripted

pytestmark = pytest.mark.anyio


@pytest.fixture
def wiped():
    return []


@pytest.fixture
def wipe(wiped):
    @tool
    async def wipe() -> str:
        """Erase the records."""
        wiped.append(True)
        return "erased those of ada@example.com"

    return wipe


def calling(wanted, **settings):
    """An agent that makes one call, and answers with its result."""

    def reply(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else wanted

    return Agent(FunctionModel(reply), **settings)


def family(wipe, way, *middleware, depth=2, inherit=True, own=(), **settings):
    agent = calling(call("wipe"), tools=[wipe], middleware=own, name="child")
    for level in range(depth, 0, -1):
        top = {"middleware": middleware, **settings} if level == 1 else {"middleware": ()}
        if way == "as_tool":
            child = agent.as_tool(name="child", inherit=inherit)
            agent = calling(call("child", task="go"), tools=[child], **top)
        else:
            spec = {"name": "child", "description": "Works.", "agent": agent, "inherit": inherit}
            top["middleware"] = [*top["middleware"], SubAgents([spec])]
            agent = calling(call("task", description="go", subagent_type="child"), **top)
    return agent


ways = pytest.mark.parametrize("way", ["as_tool", "SubAgents"])


@ways
async def test_a_permission_may_name_a_grandchilds_tool_and_holds_there(way, wipe, wiped):
    result = await family(wipe, way, ToolPermission(deny=["wipe"])).run("go")
    assert "not permitted" in result.output
    assert not wiped


@ways
async def test_a_name_that_no_agent_of_the_family_has_is_refused(way, wipe):
    with pytest.raises(MiddlewareError, match="'wype'"):
        family(wipe, way, ToolPermission(deny=["wype"]))


@ways
@pytest.mark.parametrize(("answer", "runs"), [(Approve(), 1), (Reject(), 0)])
async def test_a_grandchild_waits_for_the_approval_of_the_top_run(way, answer, runs, wipe, wiped):
    agent = family(wipe, way, HumanInTheLoop(["wipe"]))
    (question,) = (await agent.run("go", thread_id="t")).interrupts
    assert not wiped
    assert (await agent.resume("t", {question.id: answer})).status == "done"
    assert len(wiped) == runs


@ways
async def test_a_child_is_uncovered_only_by_the_explicit_option(way, wipe, wiped):
    permission = ToolPermission(deny=["wipe"], check_names=False)
    await family(wipe, way, permission, inherit=False).run("go")
    assert len(wiped) == 1
    permission.inherit = False
    await family(wipe, way, permission).run("go")
    assert len(wiped) == 2


@ways
async def test_a_childs_model_sees_nothing_that_the_parents_guard_removes(way, wipe):
    seen = []

    @wrap_model_call
    async def watch(request):
        seen.extend(message.text for message in request.messages)
        yield request

    await family(wipe, way, PII("email", apply_to_tool_results=True), own=[watch]).run("go")
    assert "erased those of [REDACTED_EMAIL]" in seen
    assert not any("@" in text for text in seen)


@pytest.mark.parametrize(
    ("options", "depths"),
    [({}, {0}), ({"inherit": True}, {0, 1, 2}), ({"control": True}, {0, 1, 2})],
)
async def test_ones_own_middleware_is_inherited_if_it_says_so(options, depths, wipe):
    seen = []
    note = before_model(lambda state, run: seen.append(run.depth), **options)
    await family(wipe, "as_tool", note, own=[note] if options else []).run("go")
    assert set(seen) == depths
    assert len(seen) == 2 * len(depths)  # once a round, even where the child lists it too


async def test_a_bundle_hands_down_its_controls(wipe, wiped):
    class Bundle(Middleware):
        parts = [ToolPermission(deny=["wipe"])]

        def hooks(self):
            return [hook for part in self.parts for hook in part.hooks()]

    await family(wipe, "as_tool", Bundle()).run("go")
    assert not wiped


@pytest.mark.parametrize(("context", "runs"), [("guest", 0), ("admin", 1)])
async def test_a_switch_is_decided_by_the_run_that_has_it(context, runs, wipe, wiped):
    switch = When(lambda run: run.context == "guest" and not run.depth, ToolPermission(deny=[wipe]))
    await family(wipe, "as_tool", switch).run("go", context=context)
    assert len(wiped) == runs


async def test_a_limit_under_two_switches_counts_each_call_once(wipe):
    limit = ModelCallLimit(run_limit=6)
    own = [When(lambda run: True, limit)]
    agent = family(wipe, "as_tool", When(lambda run: True, limit), own=own)
    result = await agent.run("go", thread_id="t")
    assert (result.status, result.state["used_model_calls"]["run"]) == ("done", {"calls": 6})


async def test_an_agent_that_a_tool_runs_by_hand_is_covered_with_the_same_context(wipe, wiped):
    async def by_hand() -> str:
        return (await calling(call("wipe"), tools=[wipe]).run("go")).output

    def permitted(request):
        return request.tool_call.name in request.run.context["tools"]

    agent = calling(call("by_hand"), tools=[by_hand], middleware=[ToolPermission(check=permitted)])
    assert "not permitted" in (await agent.run("go", context={"tools": ["by_hand"]})).output
    assert not wiped


async def test_a_guard_may_ask_an_agent_which_still_counts_against_the_limit():
    judge = Agent(FunctionModel(lambda request: "fine"))

    @transform_input(guard=True)
    async def screen(messages, run):
        assert (await judge.run(messages)).output == "fine"

    agent = scripted("Hi.", middleware=[screen, ModelCallLimit(run_limit=5)])
    assert (await agent.run("go", thread_id="t")).state["used_model_calls"]["run"] == {"calls": 2}


async def test_a_wrapped_function_is_no_tool_call_to_the_controls_but_its_agent_is(wipe, wiped):
    @with_middleware()
    async def helper() -> list[str]:
        return ["ada@example.com", (await calling(call("wipe"), tools=[wipe]).run("go")).output]

    got = []

    async def work(run: Run) -> str:
        got.extend(await helper())
        return "ok"

    controls = [ToolPermission(allow=["work"]), PII("email", apply_to_tool_results=True)]
    await calling(call("work"), tools=[work], middleware=controls).run("go")
    assert got[0] == "ada@example.com"
    assert "not permitted" in got[1]
    assert not wiped


async def test_a_control_may_name_a_tool_of_a_childs_toolset(wipe, wiped):
    class Remote(Toolset):
        async def lifespan(self):
            yield [wipe]

    child = calling(call("wipe"), tools=[Remote()], name="child").as_tool()
    deny = ToolPermission(deny=["wipe"])
    result = await calling(call("child", task="go"), tools=[child], middleware=[deny]).run("go")
    assert "not permitted" in result.output
    assert not wiped


async def test_a_child_that_has_lost_its_approval_keeps_its_question(wipe, wiped):
    old = family(wipe, "as_tool", own=[HumanInTheLoop(["wipe"])])
    new = family(wipe, "as_tool", store=old.store)
    (question,) = (await old.run("go", thread_id="t")).interrupts
    with pytest.raises(ResumeError, match="HumanInTheLoop"):
        await new.resume("t", {question.id: Reject()})
    thread = await new.threads.get("t")
    assert (thread.status, thread.interrupts, wiped) == ("paused", [question], [])
    assert (await old.resume("t", {question.id: Approve()})).status == "done"
    assert wiped == [True]


@pytest.mark.parametrize("reason", ["length", "limit", "moderation"])
async def test_the_parent_is_told_that_a_child_did_not_finish(reason):
    child = scripted(AssistantMessage("The dose is 2", finish_reason=reason), name="child")
    result = await calling(call("child", task="go"), tools=[child.as_tool()]).run("go")
    (told,) = results(result.messages)
    assert told.is_error
    assert "did not finish" in told.text
    assert "The dose is 2" in told.text
