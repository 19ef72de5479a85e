"""`agent.batch` in one process."""

import asyncio
import itertools
from contextvars import ContextVar

import anyio
import pytest

from enfold import (
    Agent,
    AssistantMessage,
    AuthError,
    Middleware,
    ToolCall,
    Usage,
    current_run,
    middleware_scope,
    wrap_model_call,
)
from enfold.batch import BatchError, BatchInput, BatchStoppedError
from enfold.testing import FunctionModel
from support.agents import on_asyncio, task_ids

both = pytest.mark.anyio
virtual = pytest.mark.trio


def agent_of(function, **settings):
    async def answer(request):
        return await function(request.messages[-1].text)

    return Agent(FunctionModel(answer), **settings)


async def shout(text):
    if text == "bad":
        raise AuthError("wrong key")
    return text.upper()


async def nap(text):
    await anyio.sleep(float(text))
    return text


async def collect(batch):
    async with batch as items:
        return [item async for item in items]


@both
async def test_a_failure_is_that_items_error():
    items = await collect(agent_of(shout).batch(["a", "bad", 7, [], "b"], ordered=True))
    assert [item.index for item in items] == [0, 1, 2, 3, 4]
    assert [item.result and item.result.output for item in items] == ["A", None, None, None, "B"]
    assert [type(item.error) for item in items[1:4]] == [AuthError, TypeError, ValueError]
    assert (items[0].error, items[1].input) == (None, "bad")


@both
async def test_no_inputs_give_no_items():
    assert await collect(agent_of(shout).batch([])) == []


@virtual
@pytest.mark.parametrize(("ordered", "order"), [(False, [1, 2, 0]), (True, [0, 1, 2])])
async def test_order(autojump_clock, ordered, order):
    items = await collect(agent_of(nap).batch(["3", "1", "2"], ordered=ordered))
    assert [item.index for item in items] == order


@virtual
async def test_concurrency_is_reached_and_kept(autojump_clock):
    await collect(agent_of(nap).batch(["1"] * 1000, concurrency=100))
    assert anyio.current_time() == 10


@virtual
@pytest.mark.parametrize(("window", "taken"), [(None, 12), (5, 5)])
async def test_a_slow_first_item_holds_the_window(autojump_clock, window, taken):
    counter = itertools.count()
    inputs = ("100" if n == 0 else "1" for n in counter)
    async with agent_of(nap).batch(inputs, concurrency=3, ordered=True, window=window):
        await anyio.sleep(50)
    assert next(counter) == taken


@both
async def test_a_slow_consumer_slows_an_endless_input():
    counter = itertools.count()
    async with agent_of(shout).batch(map(str, counter), concurrency=4) as items:
        await anext(items)
        await anyio.wait_all_tasks_blocked()
    assert next(counter) == 5


@both
async def test_items_come_while_an_async_input_waits_and_it_is_closed():
    closed = []

    async def inputs():
        try:
            yield "a"
            await anyio.sleep_forever()
        finally:
            closed.append(True)

    async with agent_of(shout).batch(inputs()) as items:
        assert (await anext(items)).result.output == "A"
    assert closed


@both
async def test_a_failing_input_is_raised_after_the_items_in_flight():
    def inputs():
        yield from ["0.01", "0"]
        raise OSError("unreadable")

    seen = []
    with pytest.raises(OSError, match="unreadable"):
        async with agent_of(nap).batch(inputs()) as items:
            async for item in items:
                seen.append(item.index)
    assert sorted(seen) == [0, 1]


@both
@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("route", ["break", "raise", "cancel"])
async def test_leaving_cancels_the_rest(route, opened):
    running = 0

    async def hang(text):
        nonlocal running
        running += 1
        try:
            return await nap(text)
        finally:
            running -= 1

    async def leave():
        before = task_ids()
        try:
            with anyio.CancelScope() as scope:
                async with agent.batch(["0"] + ["inf"] * 99, concurrency=10) as items:
                    async for _ in items:
                        await anyio.wait_all_tasks_blocked()
                        assert running == 10
                        if route == "break":
                            break
                        if route == "raise":
                            raise KeyError
                        scope.cancel()
        except KeyError:
            assert route == "raise"
        assert scope.cancelled_caught == (route == "cancel")
        assert running == 0
        await anyio.wait_all_tasks_blocked()
        assert task_ids() <= before

    agent = agent_of(hang)
    if opened:
        async with agent:
            await leave()
    else:
        await leave()


@both
async def test_an_endless_stream_of_instant_failures_can_be_cancelled():
    with anyio.move_on_after(0.05) as scope:
        await collect(agent_of(shout).batch(itertools.repeat(7)))
    assert scope.cancelled_caught


@both
@on_asyncio
async def test_a_native_timeout_ends_every_run():
    before = task_ids()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.02):
            await collect(agent_of(nap).batch(["inf"] * 50))
    assert task_ids() <= before


@both
@on_asyncio
async def test_a_cancelled_future_fails_only_its_item():
    async def wait(text):
        future = asyncio.get_running_loop().create_future()
        future.cancel() if text == "bad" else future.set_result(text)
        return await future

    bad, good = await collect(agent_of(wait).batch(["bad", "good"], ordered=True))
    assert isinstance(bad.error, BatchError)
    assert good.result.output == "good"


@virtual
async def test_cancel_still_hands_out_what_has_finished(autojump_clock):
    async with agent_of(nap).batch(["9", "2", "1", "9"], ordered=True) as items:
        await anyio.sleep(5)
        items.cancel()
        assert [item.index async for item in items] == [1, 2]


@virtual
async def test_the_end_of_a_batch_cuts_off_no_other_task(autojump_clock):
    agent, outputs = agent_of(nap), []

    async def batch(seconds):
        async with agent.batch([seconds]) as items:
            outputs.extend([item.result.output async for item in items])

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(batch, "2")
        await anyio.sleep(1)
        tasks.start_soon(batch, "3")
        async with agent.stream("4") as events:
            assert [event async for event in events]
    assert (outputs, events.result.output) == (["2", "3"], "4")


@virtual
async def test_the_timeout_counts_from_each_items_start(autojump_clock):
    batch = agent_of(nap).batch(["4", "9", "4"], concurrency=1, timeout=5)
    first, slow, last = await collect(batch)
    assert first.error is last.error is None
    assert isinstance(slow.error, TimeoutError)
    assert "5 seconds" in str(slow.error)


@both
async def test_a_wrong_key_does_not_burn_through_the_inputs():
    seen = []
    with pytest.raises(BatchStoppedError, match="AuthError: wrong key") as caught:
        async with agent_of(shout).batch(["bad"] * 10_000, max_failure_rate=0.5) as items:
            async for item in items:
                seen.append(item)
    assert 20 <= len(seen) <= 20 + 16
    assert isinstance(caught.value.__cause__, AuthError)


@both
async def test_a_key_that_expires_midway_stops_the_batch():
    counter = itertools.count()
    inputs = ("ok" if n < 1000 else "bad" for n in counter)
    with pytest.raises(BatchStoppedError):
        await collect(agent_of(shout).batch(inputs, max_failure_rate=0.5))
    assert next(counter) < 1100


@virtual
async def test_a_few_quick_failures_among_slow_successes_do_not_stop_it(autojump_clock):
    inputs = ["bad" if n % 10 == 0 else "1" for n in range(2000)]
    items = await collect(agent_of(nap).batch(inputs, concurrency=500, max_failure_rate=0.5))
    assert len(items) == 2000


@both
async def test_inputs_carry_a_thread_a_context_state_and_a_tag():
    async def tell(text):
        run = current_run()
        return f"{run.thread_id} {run.context} {run.state['n']}"

    agent = agent_of(tell)
    [item] = await collect(agent.batch([BatchInput("hi", "t1", "ctx", {"n": 1}, tag="mine")]))
    assert (item.result.output, item.tag, item.thread_id) == ("t1 ctx 1", "mine", "t1")
    assert len(await agent.history("t1")) == 2


@both
async def test_a_key_resumes_its_turn_and_repeats_no_tool():
    sent, outage = [], [AuthError("down")]

    async def send() -> str:
        sent.append(1)
        return "sent"

    async def model(text):
        if text == "sent" and outage:
            raise outage.pop()
        return "done" if text == "sent" else ToolCall("1", "send")

    agent = agent_of(model, tools=[send])
    for key, output, count in [
        ("a", None, 1),
        ("a", "done", 1),
        ("a", "done", 1),
        ("b", "done", 2),
    ]:
        [item] = await collect(agent.batch([BatchInput("go", "t", key=key)]))
        assert (item.result and item.result.output, len(sent)) == (output, count)
    [item] = await collect(agent.batch([BatchInput("go", key="a")]))
    assert "thread_id" in str(item.error)


@both
async def test_a_failed_item_has_its_usage_and_the_cost_of_each_model():
    helper = Agent(FunctionModel(lambda _: AssistantMessage("hm", usage=Usage(1, 0)), name="dear"))

    async def consult() -> str:
        return (await helper.run("?")).output

    async def model(text):
        if text == "hm":
            raise AuthError("down")
        return AssistantMessage("", [ToolCall("1", "consult")], usage=Usage(10, 0))

    agent = agent_of(model, tools=[consult])
    for rates, cost in [({"function": 1, "dear": 100}, 110), ({"function": 1}, None)]:

        def price(model, usage, rates=rates):
            return rates[model.name] * usage.input_tokens if model.name in rates else None

        items = await collect(agent.batch(["a", "b"], price=price))
        assert [(i.result, i.usage.input_tokens, i.cost) for i in items] == [(None, 11, cost)] * 2


@both
async def test_items_do_not_share_context_variables():
    seen = ContextVar("seen", default="nothing")

    async def peek(text):
        before = seen.get()
        seen.set(text)
        return before

    items = await collect(agent_of(peek).batch(["a", "b"], concurrency=1))
    assert [item.result.output for item in items] == ["nothing", "nothing"]


@both
async def test_lifespans_open_once_for_the_whole_batch_and_scopes_apply():
    opened = []

    class Pool(Middleware):
        async def lifespan(self):
            opened.append(self)
            yield

    @wrap_model_call
    async def canned(request):
        yield AssistantMessage("canned")

    own, scoped = Pool(), Pool()
    agent = agent_of(shout, middleware=[own])
    async with agent:
        with middleware_scope(scoped, canned):
            items = await collect(agent.batch(["a"] * 5))
    assert opened == [own, scoped]
    assert {item.result.output for item in items} == {"canned"}


@pytest.mark.parametrize(
    "options",
    [
        {"concurrency": 0},
        {"concurrency": None},
        {"concurrency": 1.5},
        {"window": 0},
        {"workers": 0},
        {"timeout": 0},
        {"max_failure_rate": 50},
        {"build": list},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        agent_of(shout).batch([], **options)


@both
async def test_misuse():
    agent = agent_of(shout)
    with pytest.raises(TypeError, match=r"agent\.run"):
        agent.batch("one prompt")
    batch = agent.batch(["a"])
    with pytest.raises(RuntimeError, match="async with"):
        aiter(batch)
    await collect(batch)
    with pytest.raises(RuntimeError, match="once"):
        await collect(batch)
