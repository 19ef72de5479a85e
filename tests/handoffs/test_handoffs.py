"""Who has the run and the thread, and which hooks run for it."""

import operator
import pickle
from dataclasses import dataclass
from typing import Annotated

import pytest

import enfold_middleware as mw
from enfold import (
    Agent,
    Middleware,
    MiddlewareError,
    ResumeError,
    Run,
    StateError,
    StepLimitError,
    TextDelta,
    Tool,
    ToolCall,
    Toolset,
    before_agent,
    wrap_agent,
)
from enfold.serve import ClientTools
from enfold.stores import SQLiteStore
from enfold.testing import ScriptedModel
from support.handoffs import desk, member

pytestmark = pytest.mark.anyio


async def test_a_specialist_keeps_the_thread_until_it_hands_on_or_back(tmp_path):
    async def say(text):  # Each turn has new agents, as after a restart.
        result = await desk(SQLiteStore(tmp_path / "t.db")).run(text, thread_id="t")
        return result.output, result.state["specialist"]

    assert await say("hi") == ("triage: hi", None)
    assert await say(">billing") == ("billing: >billing", "billing")
    assert await say("more") == ("billing: more", "billing")
    assert await say(">tech") == ("tech: >tech", "tech")
    assert await say(">triage") == ("triage: >triage", None)
    assert await say("bye") == ("triage: bye", None)


async def test_a_specialist_has_its_own_request_and_streams():
    model = ScriptedModel(["It is paid."])
    billing = member("billing").replace(model=model, system_prompt="Bills.")
    agent = member("triage", mw.Handoffs({billing: "Invoices.", member("tech"): ""}), mw.TodoList())
    async with agent.stream(">billing") as events:
        text = "".join([one.text async for one in events if isinstance(one, TextDelta)])
    (request,) = model.requests
    assert (text, [one.text for one in request.messages]) == ("It is paid.", [">billing"])
    assert request.system_prompt == "Bills.\n\nThe agent triage has passed this to you."
    assert [one.name for one in request.tools] == ["pay", "transfer_to_tech", "transfer_to_triage"]


class Log(Middleware):
    def __init__(self, name, log, inherit=False):
        self.name, self.log, self.inherit = name, log, inherit

    async def lifespan(self):
        self.log.append(f"{self.name} opens")
        yield self.name

    def transform_input(self, messages, run):
        self.log.append(f"{self.name} input")

    async def wrap_agent(self, request):
        self.log.append(f"{self.name} in")
        yield request
        request.run.update({self.name: "left"})
        self.log.append(f"{self.name} out")

    def before_agent(self, state, run):
        self.log.append(f"{self.name} before")

    async def wrap_model_call(self, request):
        self.log.append(f"{request.run.resource(self)} model")
        yield request

    def after_agent(self, state, run):
        self.log.append(f"{self.name} after")


async def test_each_hook_runs_once_for_the_agents_that_take_part():
    log = []
    billing, tech = member("billing", Log("b", log)), member("tech")
    agent = member("triage", Log("all", log, True), Log("t", log), mw.Handoffs([billing, tech]))
    async with agent:
        await agent.run(">billing >tech >billing", thread_id="t")
        assert ", ".join(log) == (
            "all opens, t opens, b opens, all input, t input, all in, t in, all before, t before, "
            "all model, t model, b in, b before, all model, b model, all model, all model, "
            "b model, b after, all after, b out, t out, all out"
        )
        assert {"all", "t", "b"} <= (await agent.state("t")).keys()
        log.clear()
        await agent.run("more", thread_id="t")
    assert ", ".join(log) == (
        "all input, b input, all in, b in, all before, b before, all model, b model, b after, "
        "all after, b out, all out"
    )


async def test_a_specialist_brings_a_toolset_state_and_a_context():
    @dataclass
    class Customer:
        id: int

    class Count:
        lookups: Annotated[int, operator.add] = 10

    async def lookup(run: Run) -> str:
        run.update(lookups=1)
        return f"customer {run.context.id}"

    class Server(Toolset):
        async def lifespan(self):
            yield [Tool(lookup)]

    billing = member("billing").replace(
        tools=[Server()], state_schema=Count, context_schema=Customer
    )
    agent = member("triage", mw.Handoffs([billing]))
    await agent.run(">billing !lookup", thread_id="t", context={"id": 7})
    result = await agent.run("!lookup", thread_id="t", context={"id": 8})
    assert (result.output, result.state["lookups"]) == ("billing: customer 8", 12)


async def test_the_run_has_one_output_type():
    billing = member("billing").replace(model=ScriptedModel(['{"due": 5}']))
    agent = member("triage", mw.Handoffs([billing])).replace(output_type=dict[str, int])
    assert (await agent.run(">billing")).output == {"due": 5}
    with pytest.raises(MiddlewareError, match="another output_type"):
        member("triage", mw.Handoffs([billing.replace(output_type=dict[str, int])]))


async def test_the_first_agents_controls_cover_specialists_at_any_depth():
    async def refund() -> str:
        raise AssertionError

    refunds = member("refunds").replace(tools=[refund])
    billing = member("billing", mw.Handoffs([refunds]))
    permission = mw.ToolPermission(deny=["refund", "transfer_to_triage"])
    permission.inherit = False
    agent = member("triage", permission, mw.Handoffs([billing]))
    result = await agent.run(">billing >refunds !refund", thread_id="t")
    assert result.output.startswith("refunds:") and "not permitted" in result.output
    assert (await agent.run(">billing", thread_id="t")).state["specialist"] == "billing"


async def test_a_specialists_limit_does_not_undo_the_first_agents_count():
    billing = member("billing", mw.ModelCallLimit(run_limit=9))
    limit = mw.ModelCallLimit(thread_limit=4)
    agent = member("triage", limit, mw.Handoffs([billing, member("tech")]))
    assert (await agent.run(">billing >tech >billing", thread_id="t")).status == "done"
    assert (await agent.run("more", thread_id="t")).stop_reason == "limit"


async def test_a_ring_is_bounded_and_each_run_counts_anew():
    agent, ring = desk(), ">billing >tech >triage " * 3
    result = await agent.run(ring, thread_id="t")
    assert sum(one.text.startswith("Transferred") for one in result.messages) == 5
    assert result.output.startswith("tech:") and "too often" in result.output
    assert (await agent.run(">triage", thread_id="t")).output == "triage: >triage"
    with pytest.raises(StepLimitError):
        await desk().replace(max_steps=3).run(ring)


async def test_of_two_transfers_in_one_reply_the_first_counts():
    calls = [ToolCall("1", "transfer_to_tech"), ToolCall("2", "transfer_to_billing")]
    result = await desk().replace(model=ScriptedModel([calls])).run("Hi")
    assert result.state["specialist"] == "tech"
    assert [one.is_error for one in result.messages[2:4]] == [False, True]


async def test_a_specialists_guards_screen_what_others_were_told():
    seen = []

    def remember(request):
        seen.extend(one.text for one in request.messages)
        return "Hello."

    billing = member("billing", mw.PII("email"), model=remember)
    tech = member("tech", mw.PII("email", strategy="block"))
    agent = member("triage", mw.Handoffs([billing, tech]))
    await agent.run("ada@example.com", thread_id="t")
    with pytest.raises(mw.BlockedError):
        await agent.run(">tech", thread_id="t")
    with pytest.raises(mw.BlockedError):
        await agent.resume("t")
    assert (await agent.run("hi", thread_id="t")).output == "triage: hi"
    await agent.run(">billing", thread_id="t")
    assert "[REDACTED_EMAIL]" in seen and "example.com" not in str(seen)


async def test_specialists_with_a_reversible_guard_each_lose_no_value():
    addresses = [f"{name}@example.com" for name in ("ada", "lin", "sam")]
    unused = iter(addresses)

    async def lookup() -> str:
        return next(unused)

    billing, tech = (
        member(name, mw.PII("email", strategy="reversible")).replace(tools=[lookup])
        for name in ("billing", "tech")
    )
    agent = member("triage", mw.Handoffs([billing, tech]))
    result = await agent.run(">billing !lookup >tech !lookup >billing !lookup", thread_id="t")
    hidden = " ".join(one.text for one in result.messages if one.text.startswith("[EMAIL"))
    assert (await agent.run(hidden, thread_id="t")).output == f"billing: {' '.join(addresses)}"


@pytest.mark.parametrize("next_agent", ["tech", "triage"])
@pytest.mark.parametrize("pauses", [False, True])
async def test_values_that_a_former_specialist_restores_are_not_logged(caplog, next_agent, pauses):
    caplog.set_level("INFO", "enfold")
    billing = member("billing", mw.PII("email", strategy="reversible"))
    handoffs = mw.Handoffs([billing, member("tech")])
    agent = member("triage", mw.Logging(content=True), mw.HumanInTheLoop(["pay"]), handoffs)
    await agent.run(">billing", thread_id="t")
    orders = f">{next_agent} {'!pay >billing >' + next_agent if pauses else ''}"
    result = await agent.run(f"{orders} ada@example.com", thread_id="t")
    if pauses:
        result = await agent.resume("t", {result.interrupts[0].id: mw.Approve()})
    assert result.output.startswith(next_agent) and result.output.endswith("ada@example.com")
    assert "event='run'" in caplog.text and "ada@example.com" not in caplog.text


async def test_a_former_specialists_agent_hook_covers_the_run_after_a_pause(tmp_path):
    def agent():
        def signing(name):
            @wrap_agent
            async def sign(request):
                result = yield request
                yield result.replace(output=f"{result.output} /{name}")

            return sign

        tech = member("tech", signing("tech"), mw.HumanInTheLoop(["pay"]))
        handoffs = mw.Handoffs([member("billing", signing("billing")), tech])
        return member("triage", handoffs).replace(store=SQLiteStore(tmp_path / "t.db"))

    unpaused = await agent().run(">billing >tech", thread_id="u")
    paused = await agent().run(">billing >tech !pay", thread_id="t")
    resumed = await agent().resume("t", {paused.interrupts[0].id: mw.Approve()})
    assert unpaused.output.endswith(" /tech /billing")
    assert resumed.output == "tech: paid by tech /tech /billing"
    assert (await agent().run("next", thread_id="t")).output == "tech: next /tech"


async def test_a_pause_keeps_the_specialist_and_its_controls_across_a_restart(tmp_path):
    store = SQLiteStore(tmp_path / "t.db")
    paused = await desk(store, mw.HumanInTheLoop(["pay"])).run(">billing !pay", thread_id="t")
    answers = {paused.interrupts[0].id: mw.Approve()}
    with pytest.raises(ResumeError, match="had HumanInTheLoop"):
        await desk(store).resume("t", answers)
    result = await desk(store, mw.HumanInTheLoop(["pay"])).resume("t", answers)
    assert result.output == "billing: paid by billing"


@pytest.mark.parametrize("kind", ["before_agent", "wrap_agent"])
async def test_a_specialist_may_pause_as_it_takes_over(kind):
    log = []

    @before_agent
    def ask_before(state, run):
        log.append(run.interrupt("Who are you?"))

    @wrap_agent
    async def ask_around(request):
        log.append(request.run.interrupt("Who are you?"))
        yield request

    billing = member("billing", ask_before if kind == "before_agent" else ask_around)
    agent = member("triage", Log("all", log, True), mw.Handoffs([billing]))
    paused = await agent.run(">billing", thread_id="t")
    result = await agent.resume("t", {paused.interrupts[0].id: "Ada"})
    assert result.output == "billing: >billing"
    assert (log.count("Ada"), log.count("all before")) == (1, 1)


async def test_a_transfer_can_need_approval():
    agent = desk().with_middleware(mw.HumanInTheLoop(["transfer_to_tech"]))
    paused = await agent.run(">billing >tech", thread_id="t")
    assert paused.state["specialist"] == "billing"
    result = await agent.resume("t", {paused.interrupts[0].id: mw.Approve()})
    assert result.state["specialist"] == "tech"


@pytest.mark.parametrize("others", [[], ["tech"]])
async def test_a_deploy_removes_the_specialist(others):
    old = desk(None, mw.HumanInTheLoop(["pay"]))
    paused = await old.run(">billing !pay", thread_id="paused")
    await old.run(">billing", thread_id="idle")
    new = old.replace(middleware=[mw.Handoffs(map(member, others))] if others else [])
    assert (await new.run("hi", thread_id="idle")).output == "triage: hi"
    with pytest.raises(ResumeError, match="specialist 'billing'"):
        await new.resume("paused", {paused.interrupts[0].id: mw.Approve()})
    assert (await new.run("hi", thread_id="paused", discard_pause=True)).output == "triage: hi"


async def test_a_hook_may_retry_the_run_or_start_it_over():
    @wrap_agent
    async def again(request):
        try:
            yield request
        except OSError:
            yield request
        yield request.replace(messages=[request.messages[0].replace(content="anew")])

    log = []
    billing = member("billing", Log("b", log)).replace(model=ScriptedModel([OSError(), "Paid."]))
    result = await member("triage", again, mw.Handoffs([billing])).run(">billing", thread_id="t")
    assert (result.output, result.state["specialist"]) == ("triage: anew", None)
    assert (log.count("b in"), log.count("b before"), log.count("b after")) == (2, 1, 1)


async def test_a_hook_may_choose_the_agent_and_the_state_may_not():
    def to(name):
        return before_agent(lambda state, run: {"jump_to": f"agent:{name}"})

    agent = desk()
    assert (await agent.run("hi", thread_id="t", middleware=[to("tech")])).output == "tech: hi"
    with pytest.raises(StateError, match="triage, billing, tech"):
        await agent.run("hi", middleware=[to("sales")])
    with pytest.raises(StateError, match="cannot set 'specialist'"):
        await agent.run("hi", state={"specialist": "billing"})


async def test_forks_subagents_and_pickles_keep_their_specialists():
    agent = pickle.loads(pickle.dumps(desk(None, mw.HumanInTheLoop(["pay"]))))
    await agent.run(">tech", thread_id="t")
    await agent.threads.fork("t", "copy")
    assert (await agent.run("hi", thread_id="copy")).output == "tech: hi"
    model = ScriptedModel([ToolCall("1", "triage", {"task": ">billing !pay"}), "Done."])
    lead = Agent(model, tools=[agent.as_tool()])
    paused = await lead.run("Pay", thread_id="t")
    result = await lead.resume("t", {paused.interrupts[0].id: mw.Approve()})
    assert result.messages[2].text == "billing: paid by billing"


async def test_handoffs_may_be_given_for_one_run_or_switched():
    handoffs = mw.Handoffs([member("billing")])
    assert (await member("a").run(">billing", middleware=[handoffs])).output == "billing: >billing"
    agent = member("a", mw.When(lambda run: run.context, handoffs))
    assert (await agent.run(">billing", context=True)).state["specialist"] == "billing"
    assert (await agent.run(">billing", context=False)).state["specialist"] is None


def test_a_batch_divides_a_limit_that_specialists_share():
    limit, plain = mw.RateLimit(requests_per_minute=60), mw.Handoffs([member("billing")])
    part = mw.Handoffs([member("billing", limit), member("tech", limit)]).divided(2)
    billing, tech = part.specialists(member("triage"))
    assert billing.middleware[0] is tech.middleware[0] is not limit
    assert plain.divided(2) is plain


async def test_a_front_ends_tools_reach_a_specialist():
    agent, declared = desk().with_middleware(ClientTools()), {"tools": [{"name": "locate"}]}
    paused = await agent.run(">tech !locate", thread_id="t", state={"client_tools": declared})
    result = await agent.resume("t", {paused.interrupts[0].id: {"content": "Oslo"}})
    assert result.output == "tech: Oslo"


def test_mistakes_are_named_when_the_agent_is_built():
    with pytest.raises(ValueError, match="needs a name"):
        mw.Handoffs([Agent(ScriptedModel([]))])
    with pytest.raises(TypeError, match="list of agents"):
        mw.Handoffs(member("billing"))
    with pytest.raises(MiddlewareError, match="named 'triage'"):
        member("triage", mw.Handoffs([member("triage")]))
    with pytest.raises(MiddlewareError, match="'pai'"):
        desk().with_middleware(mw.HumanInTheLoop(["pai"]))


@pytest.mark.real_model
@pytest.mark.timeout(600)
@pytest.mark.parametrize("anyio_backend", ["asyncio"], indirect=True)
async def test_the_embedded_model_hands_over():
    async def amount_due() -> str:
        """The amount of the customer's open invoice."""
        return "417 euros"

    billing = Agent("local", tools=[amount_due], name="billing")
    specialists = {
        billing: "Invoices and payments.",
        Agent("local", name="tech"): "Broken devices.",
    }
    prompt = "Transfer the user to the agent that fits."
    agent = Agent("local", middleware=[mw.Handoffs(specialists)], system_prompt=prompt)
    result = await agent.run("How much is my open invoice?", thread_id="t")
    assert result.state["specialist"] == "billing"
    assert "417" in result.output, result.messages
