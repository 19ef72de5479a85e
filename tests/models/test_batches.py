"""`BatchModel` in one process: gathering, limits, failures, costs and other middleware."""

import logging
from dataclasses import dataclass

import anyio
import pytest

from enfold import (
    Agent,
    AuthError,
    BadRequestError,
    ContextOverflowError,
    ModelError,
    QuotaError,
    RefusalError,
    ServerError,
    StoreError,
    TextDelta,
    TransportError,
    task_group,
)
from enfold.models import BatchModel, OpenAIChat, Profile
from enfold.models._batch import sender
from enfold.models._batch.anthropic import AnthropicBatches
from enfold.models._batch.api import BatchAPI
from enfold.models._batch.openai import OpenAIBatches
from enfold.stores import SQLiteStore
from enfold.testing import ScriptedModel, SimulatedProvider, _anthropic_batches, _openai_batches
from enfold_middleware import Budget, Hedge, ModelRetry, RateLimit, Timeout, UsageTracker, cost_of
from support.agents import streamed, task_ids
from support.provider_batches import (
    MODELS,
    batch_model,
    both_providers,
    draw_ticket,
    on_trio,
    outputs,
    rows,
    run_all,
    stop_when,
    ticket_agent,
    until,
)

pytestmark = pytest.mark.anyio
every_api = pytest.mark.parametrize("api", MODELS)


@pytest.mark.parametrize(
    ("api", "anyio_backend"),
    [("chat", "trio"), ("responses", "asyncio"), ("anthropic", "asyncio")],
    indirect=["anyio_backend"],
)
async def test_the_rounds_of_many_runs_share_batches(api, tmp_path):
    async with SimulatedProvider() as provider:
        agent = ticket_agent(batch_model(api, provider.url, tmp_path, gather=0.25), tmp_path)
        items = await run_all(agent, rows(30))
        stats = provider.stats()
    assert [item.result.output.partition(":")[0] for item in items] == rows(30)
    assert all(item.usage.output_tokens for item in items)
    assert (stats.batched, stats.requests) == (60, 0)
    assert stats.batches <= 6  # There are two, unless the store's commits are far apart.


@every_api
@on_trio
async def test_a_structured_answer(api, tmp_path):
    @dataclass
    class Label:
        name: str

    async with SimulatedProvider() as provider:
        agent = Agent(batch_model(api, provider.url, tmp_path), output_type=Label)
        assert await outputs(agent, ['a\n"é"\u2028']) == [Label('a\n"é"\u2028')]


async def test_separate_runs_share_a_batch_and_survive_the_one_that_leads(tmp_path):
    async with SimulatedProvider(batch_seconds=0.2) as provider:
        before, said = task_ids(), []
        model = batch_model("chat", provider.url, tmp_path, gather=0.1)

        async def ask(text):
            said.append((await model.ask(text)).text)

        async with task_group() as rest, task_group() as first:
            first.start_soon(ask, "first")
            await anyio.wait_all_tasks_blocked()
            for text in rows(5):
                rest.start_soon(ask, text)
            await until(lambda: provider.stats().batches)
            first.cancel_scope.cancel()
        assert sorted(said) == rows(5)
        assert provider.stats().batches == 1
        assert task_ids() <= before


@on_trio
async def test_a_call_that_is_cancelled_before_its_batch_leaves_is_not_sent(tmp_path):
    async with SimulatedProvider() as provider:
        agent = Agent(batch_model("chat", provider.url, tmp_path, gather=0.2))
        async with task_group() as group:
            group.start_soon(agent.run, "kept")
            with anyio.move_on_after(0.05):
                await agent.run("dropped")
        assert provider.stats().batched == 1


@both_providers
@pytest.mark.parametrize(("limit", "most", "batches"), [("requests", 4, 3), ("bytes", 4500, 4)])
async def test_batches_keep_to_the_limits(api, limit, most, batches, tmp_path, monkeypatch, caplog):
    for ours, theirs in (OpenAIBatches, _openai_batches), (AnthropicBatches, _anthropic_batches):
        assert getattr(ours, f"max_{limit}") == getattr(theirs, f"MAX_{limit.upper()}")
        monkeypatch.setattr(ours, f"max_{limit}", most)
        monkeypatch.setattr(theirs, f"MAX_{limit.upper()}", most)
    inputs = [text + "é" * 500 for text in rows(10)]
    async with SimulatedProvider() as provider:
        agent = Agent(batch_model(api, provider.url, tmp_path))
        assert await outputs(agent, inputs) == inputs
        assert provider.stats().batches == batches
    assert not caplog.records


@both_providers
async def test_a_request_that_no_batch_can_hold_fails_alone(api, tmp_path, monkeypatch):
    monkeypatch.setattr(OpenAIBatches, "max_bytes", 1000)
    monkeypatch.setattr(AnthropicBatches, "max_bytes", 1000)
    async with SimulatedProvider() as provider:
        large, small = await run_all(
            Agent(batch_model(api, provider.url, tmp_path)), ["x" * 999, "x"]
        )
    assert isinstance(large.error, ContextOverflowError)
    assert small.result.output == "x"


@both_providers
async def test_a_full_queue_only_delays(api, tmp_path):
    async with SimulatedProvider(batch_queue=7, batch_seconds=0.03) as provider:
        assert await outputs(Agent(batch_model(api, provider.url, tmp_path)), rows(20)) == rows(20)
        assert provider.stats().batched == 20


@both_providers
@pytest.mark.parametrize(
    "fault", ["cut", 500, *(pytest.param(n, marks=pytest.mark.slow) for n in (413, 429))]
)
async def test_a_fault_in_sending_is_overcome_without_paying_twice(api, fault, tmp_path):
    async with SimulatedProvider(batch_faults=[fault], batch_seconds=0.1) as provider:
        model = batch_model(api, provider.url, tmp_path)
        assert await outputs(Agent(model), rows(6)) == rows(6)
        assert provider.stats().batched == 6


@both_providers
async def test_a_failed_poll_or_a_torn_download_is_tried_again(api, tmp_path, monkeypatch, caplog):
    get, lines, faults = BatchAPI.get, BatchAPI._lines, ["download", "poll"]

    async def failing(self, id):
        if "poll" in faults:
            raise TransportError(faults.pop())
        return await get(self, id)

    async def tearing(response):
        first, *rest = await lines(response)
        return [first, rest[0][:30]] if faults and faults.pop() else [first, *rest]

    monkeypatch.setattr(BatchAPI, "get", failing)
    monkeypatch.setattr(BatchAPI, "_lines", staticmethod(tearing))
    async with SimulatedProvider() as provider:
        assert await outputs(Agent(batch_model(api, provider.url, tmp_path)), rows(3)) == rows(3)
        assert provider.stats().batched == 3
    assert caplog.text.count("will try again") == 2


@on_trio
async def test_a_full_pool_of_threads_does_not_hold_up_a_batch(tmp_path):
    async with SimulatedProvider() as provider:
        model, pool = (
            batch_model("chat", provider.url, tmp_path),
            anyio.to_thread.current_default_thread_limiter(),
        )
        pool.total_tokens = 1
        with anyio.fail_after(30):
            reply = await anyio.to_thread.run_sync(anyio.from_thread.run, model.ask, "hi")
    assert reply.text == "hi"


@pytest.mark.slow
@pytest.mark.timeout(600)
@on_trio
async def test_one_request_more_than_openai_takes_makes_a_second_batch(tmp_path, caplog):
    caplog.set_level(logging.INFO, "enfold")
    async with SimulatedProvider() as provider:
        agent = Agent(batch_model("chat", provider.url, tmp_path, gather=20, poll_interval=0.5))
        assert await outputs(agent, rows(50_001), concurrency=50_001) == rows(50_001)
        assert provider.stats().batches == 2
    assert "with 50000 request" in caplog.text


@both_providers
async def test_a_refused_batch_fails_its_calls_and_leaves_nothing_to_wait_for(api, tmp_path):
    async with SimulatedProvider(batch_faults=[401]) as provider:
        agent = Agent(batch_model(api, provider.url, tmp_path))
        errors = [item.error for item in await run_all(agent, rows(2))]
        assert [type(error) for error in errors] == [AuthError, AuthError]
        assert errors[0] is not errors[1]
        assert await outputs(agent, rows(2)) == rows(2)


@on_trio
async def test_an_address_that_never_answered_fails_at_once(tmp_path):
    async with SimulatedProvider() as provider:
        model = batch_model("chat", provider.url, tmp_path)
    with pytest.raises(TransportError, match=r"POST http://127.0.0.1:\d+/v1/files"):
        await model.ask("hi")


@both_providers
async def test_a_provider_that_never_takes_a_batch_is_given_up(api, tmp_path, monkeypatch):
    monkeypatch.setattr(sender, "_PATIENCE", 0.1)
    async with SimulatedProvider(batch_faults=[429] * 1000) as provider:
        with pytest.raises(ModelError, match="429"):
            await batch_model(api, provider.url, tmp_path).ask("hi")


@both_providers
async def test_requests_fail_one_by_one_and_retries_join_a_later_batch(api, tmp_path):
    async with SimulatedProvider(faults=[None, 400, 500, "refusal"] * 2) as provider:
        agent = Agent(batch_model(api, provider.url, tmp_path))
        kinds = {type(item.error) for item in await run_all(agent, rows(4))}
        assert kinds == {type(None), BadRequestError, ServerError, RefusalError}
        items = await run_all(agent.with_middleware(ModelRetry(initial_delay=0)), [*"abcd"])
        assert {type(item.error) for item in items} == kinds - {ServerError}
        assert provider.stats().batches == 3


@on_trio
async def test_one_line_that_fails_validation_does_not_fail_the_others(tmp_path, monkeypatch):
    prepare = OpenAIBatches.prepare

    def spoiling(self, name, bodies):
        return prepare(self, name, [b"{]" if b"bad" in body else body for body in bodies])

    monkeypatch.setattr(OpenAIBatches, "prepare", spoiling)
    async with SimulatedProvider() as provider:
        agent = Agent(batch_model("chat", provider.url, tmp_path))
        one, bad, two = await run_all(agent, ["one", "bad", "two"])
    assert isinstance(bad.error, BadRequestError)
    assert (one.result.output, two.result.output) == ("one", "two")


@both_providers
async def test_what_an_expired_batch_left_out_is_sent_again(api, tmp_path):
    async with SimulatedProvider(faults=[None, "stall"], batch_expiry=0.1) as provider:
        model = batch_model(api, provider.url, tmp_path)
        assert await outputs(Agent(model), rows(3)) == rows(3)
        assert (provider.stats().batches, provider.stats().batched) == (2, 3)
    async with SimulatedProvider(faults={"stall": 1}, batch_expiry=0.01) as provider:
        with pytest.raises(ServerError, match="3 batches expired"):
            await batch_model(api, provider.url, tmp_path).ask("hi")


@both_providers
async def test_cancelling_keeps_what_was_answered_and_fails_the_rest(api, tmp_path, caplog):
    caplog.set_level(logging.INFO, "enfold")
    async with SimulatedProvider(faults=[None, "stall", "stall"]) as provider:
        model = batch_model(api, provider.url, tmp_path)
        async with Agent(model).batch(rows(3)) as items:
            await until(lambda: "Sent batch" in caplog.text)
            assert await batch_model(api, provider.url, tmp_path).cancel() == 1
            errors = [item.error async for item in items if item.error]
        assert ["was cancelled" in str(error) for error in errors] == [True, True]
        assert not any(error.retryable for error in errors)
        assert await model.cancel() == 0


@on_trio
async def test_timeouts_hedges_and_rate_limits_leave_a_waiting_call_alone(tmp_path):
    limit = RateLimit(requests_per_minute=1, max_concurrent=1)
    async with SimulatedProvider(batch_seconds=0.4) as provider:
        model = batch_model("chat", provider.url, tmp_path, gather=0.1)
        agent = Agent(model, middleware=[Hedge(0.2), Timeout(model=0.2, idle=0.2), limit])
        with anyio.fail_after(30):
            async with task_group() as group:
                group.start_soon(outputs, agent, rows(3))
                events, _ = await streamed(agent.stream("hi"))
        assert [event.text for event in events if isinstance(event, TextDelta)] == ["hi"]
        assert provider.stats().batched == 4


@on_trio
@pytest.mark.parametrize(
    "prices", [None, {"anthropic:claude-sonnet-4-5": {"input": 7, "output": 9}}]
)
async def test_it_costs_half_wherever_cost_is_counted(prices, tmp_path):
    def price(model, usage):
        return cost_of(usage, model, prices=prices)

    text = "word " * 2000
    async with SimulatedProvider() as provider:
        model, tracker = (
            batch_model("anthropic", provider.url, tmp_path),
            UsageTracker(prices=prices),
        )
        agent = Agent(model.with_middleware(ModelRetry()), middleware=[tracker])
        [item] = await run_all(agent, [text], price=price)
        full = price(model.model, item.usage)
        assert item.cost == tracker.total.cost == full / 2 > 0
        full_input = price(model.model, item.usage.replace(output_tokens=0))
        for share, status in (0.7, "done"), (0.3, "incomplete"):
            budget = Budget(cost=share * full_input, prices=prices)
            assert (await agent.run(text, middleware=[budget])).status == status


@on_trio
async def test_tools_without_stored_threads_are_refused_before_anything_is_paid(tmp_path):
    async with SimulatedProvider() as provider:
        agent = Agent(batch_model("chat", provider.url, tmp_path), tools=[draw_ticket])
        with pytest.raises(StoreError, match="Give the agent a store"):
            await agent.run("hi", thread_id="in memory")
        assert provider.stats().batches == 0


def test_what_cannot_work_is_refused(tmp_path):
    record, plain = tmp_path / "job", OpenAIChat("gpt-4o")
    for model in "groq:llama", ScriptedModel([]):
        with pytest.raises(ValueError, match="no batch API"):
            BatchModel(model, record)
    with pytest.raises(ValueError, match="Wrap the BatchModel instead"):
        BatchModel(plain.with_middleware(ModelRetry()), record)
    with pytest.raises(ValueError, match="above zero"):
        BatchModel(plain, record, poll_interval=0)
    with pytest.raises(ValueError, match="Leave out the workers"):
        Agent(BatchModel(plain, record)).batch(["hi"], workers=2)
    assert not [*tmp_path.iterdir()]


@both_providers
@pytest.mark.parametrize("where", ["faults", "batch_faults"])
async def test_a_profile_names_the_error_of_a_request_or_a_batch(api, where, tmp_path):
    async with SimulatedProvider(**{where: [400]}) as provider:
        profile = Profile(errors={".": QuotaError})
        agent = Agent(batch_model(api, provider.url, tmp_path, profiles=[profile]))
        with pytest.raises(QuotaError):
            await agent.run("hi")


@both_providers
async def test_a_restart_inside_a_subagent_pays_for_nothing_again(api, tmp_path):
    async with SimulatedProvider(batch_seconds=0.2) as provider:

        def started():
            model = batch_model(api, provider.url, tmp_path)
            clerk = Agent(model, tools=[draw_ticket], name="clerk").as_tool(description="Clerk.")
            return Agent(model, tools=[clerk], store=SQLiteStore(tmp_path / "t.db"))

        # The third batch has the subagent's request with its tool's random result.
        await stop_when(lambda: provider.stats().batches == 3, started(), ["row"])
        [output] = await outputs(started(), ["row"])
        assert ("ticket" in output, provider.stats().batched) == (True, 4)


@on_trio
async def test_a_subagents_tools_need_stored_threads_too(tmp_path):
    async with SimulatedProvider() as provider:
        clerk = Agent(batch_model("chat", provider.url, tmp_path), tools=[draw_ticket])
        tools = [clerk.as_tool(name="clerk", description="Clerk.")]
        with pytest.raises(StoreError, match="Give the agent a store"):
            await Agent(provider.model(), tools=tools).run("hi")
        assert provider.stats().batches == 0
