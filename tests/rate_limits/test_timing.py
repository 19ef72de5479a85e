import math
import pickle
import random

import anyio
import pytest

from enfold import (
    Agent,
    AssistantMessage,
    BadRequestError,
    QuotaError,
    RateLimitError,
    ServerError,
    Usage,
    tool,
    with_middleware,
)
from enfold.testing import FunctionModel
from enfold_middleware import ModelFallback, ModelRetry, RateLimit, RateLimitWaitError
from support.agents import call, scripted
from support.timing import Timed, near, run_all, virtual_time

pytestmark = pytest.mark.anyio
anyio_backend = virtual_time


def limited(model, *others, **options):
    return Agent(model, middleware=[RateLimit(**options), *others])


def using(tokens):
    return AssistantMessage("ok", usage=Usage(tokens))


@pytest.mark.parametrize(
    ("options", "starts"),
    [
        ({"requests_per_minute": 30}, [0, 2, 4, 6]),
        ({"requests_per_minute": 480}, [0, 0, 0.125, 0.25]),
        ({"requests_per_minute": 30, "burst": 3}, [0, 0, 0, 2]),
        ({"max_concurrent": 2}, [0, 0, 1, 1]),
    ],
)
async def test_the_pace_also_after_a_long_rest(options, starts):
    model = Timed((1, "ok"))
    agent = limited(model, **options)
    await run_all(agent, 4)
    await anyio.sleep_until(1000)
    await run_all(agent, 4)
    assert model.starts == near(starts + [1000 + start for start in starts])


@pytest.mark.parametrize("order", [1, -1])
async def test_every_attempt_counts_wherever_it_stands(order):
    first, second = Timed(ServerError), Timed()
    stack = [RateLimit(requests_per_minute=6), ModelFallback(second), ModelRetry(1)][::order]
    await Agent(first, middleware=stack).run("Hi")
    assert first.starts + second.starts == near([0, 10, 20] if order == 1 else [0, 10])


async def test_a_retry_does_not_keep_its_slot_while_it_sleeps():
    model = Timed(ServerError, "ok")
    await run_all(limited(model, ModelRetry(jitter=False), max_concurrent=1), 2)
    assert (model.prompts, model.starts) == (["0", "1", "0"], near([0, 0, 1]))


async def test_use_beyond_the_reservation_is_a_debt():
    model = Timed(using(1200), using(1))
    model.settings = {"max_tokens": 95}  # with the prompt, 100
    await run_all(limited(model, tokens_per_minute=600, token_burst=600), 2)
    assert model.starts == near([0, 70])


async def test_a_whole_minutes_tokens_fit_in_one_request():
    model = Timed(using(600))
    model.settings = {"max_tokens": 595}
    await run_all(limited(model, tokens_per_minute=600), 2)
    assert model.starts == near([0, 60])


async def test_a_refund_wakes_the_next_in_line():
    model = Timed((1, using(10)))
    model.settings = {"max_tokens": 500}
    await run_all(limited(model, tokens_per_minute=600, token_burst=600), 2)
    assert model.starts == near([0, 1])


@pytest.mark.parametrize(
    ("outcome", "start"), [(BadRequestError(status=400), 0), (ServerError, 60), ("no usage", 60)]
)
async def test_tokens_come_back_only_if_surely_unused(outcome, start):
    model = Timed(outcome)
    model.settings = {"max_tokens": 595}
    await run_all(limited(model, tokens_per_minute=600, token_burst=600), 2)
    assert model.starts == near([0, start])


async def test_the_estimate_covers_the_prompt_and_the_tools():
    @tool(description="word " * 400)
    async def wordy() -> None: ...

    agent = limited(Timed(), tokens_per_minute=400)
    await agent.run("Hi")
    for large in agent.replace(tools=[wordy]), agent.replace(system_prompt="word " * 400):
        with pytest.raises(BadRequestError, match="never has more than 400"):
            await large.run("Hi")


async def test_reservations_learn_how_long_replies_are():
    model = Timed((1, using(2000)))
    agent = limited(model, tokens_per_minute=6000)
    for _ in range(6):
        await agent.run("Hi")
    await anyio.sleep(100)
    await run_all(agent, 10)
    assert model.peak in (2, 3)


async def test_each_key_has_its_own_limit_and_idle_keys_are_dropped():
    model = Timed()
    limit = RateLimit(requests_per_minute=1, key=lambda request: request.messages[0].text)
    agent = Agent(model, middleware=[limit])
    await run_all(agent, ["a", *map(str, range(200)), "a"], gap=0.1)
    assert model.starts[-2:] == near([20, 60])
    await run_all(agent, [f"new {n}" for n in range(600)], gap=10)
    assert len(limit._queues) < 300


async def test_a_429_holds_back_all_callers_of_that_model_and_no_other():
    first, second = Timed(RateLimitError(retry_after=30), "ok"), Timed()
    limit = RateLimit(max_concurrent=1, key=lambda request: request.run.context)
    agent = Agent(first, middleware=[ModelFallback(second), limit])
    async with anyio.create_task_group() as group:
        for prompt, tenant in ("a", 1), ("b", 1), ("c", 2), ("d", 1):
            group.start_soon(lambda p=prompt, t=tenant: agent.run(p, context=t))
            await anyio.sleep(1)
        await Agent(second, middleware=[limit]).run("e", context=1)
    assert (first.starts, second.starts) == (near([0, 30, 30, 30]), near([0, 4]))
    assert [prompt for prompt in first.prompts if prompt != "c"] == ["a", "b", "d"]


async def test_a_429_also_holds_the_caller_that_is_at_the_meter():
    model = Timed((1, RateLimitError(retry_after=30)), "ok")
    await run_all(limited(model, requests_per_minute=30), 3)
    assert (model.starts, model.prompts) == (near([0, 31, 33]), ["0", "1", "2"])


@pytest.mark.parametrize(("error", "start"), [(RateLimitError, 1), (QuotaError(status=429), 0)])
async def test_a_429_without_advice_and_one_about_money(error, start):
    model = Timed(error, "ok")
    await run_all(limited(model), 2)
    assert model.starts == near([0, start])


async def test_waiters_for_different_models_keep_their_order():
    models, limit = [Timed((1, "ok")), Timed((1, "ok"))], RateLimit(max_concurrent=1)
    async with anyio.create_task_group() as group:
        for index in 0, 0, 0, 1, 0, 1:
            group.start_soon(Agent(models[index], middleware=[limit]).run, "Hi")
            await anyio.sleep(0.001)
    assert [model.starts for model in models] == [near([0, 1, 2, 4]), near([3, 5])]


async def test_max_wait():
    outcomes = await run_all(limited(Timed((3, "ok")), max_concurrent=1, max_wait=5), 3)
    assert outcomes[:2] == ["ok", "ok"] and isinstance(outcomes[2], RateLimitWaitError)


@pytest.mark.parametrize(
    "limits", [{"requests_per_minute": 2}, {"tokens_per_minute": 600, "token_burst": 300}]
)
@pytest.mark.parametrize("rival", [False, True])
async def test_a_tenant_that_waits_as_advised_gets_in(limits, rival):
    model = Timed()
    agent = limited(model, max_wait=20, key=lambda request: "acme", **limits)
    await agent.run("first")
    async with anyio.create_task_group() as group:
        if rival:
            group.start_soon(lambda: after(19, run_all, agent, ["rival"]))
        (refusal,) = await run_all(agent, ["refused"])
        await anyio.sleep(refusal.retry_after)
    asked = anyio.current_time()
    await agent.run("again")
    assert model.starts[-1] == near(asked) and asked < (61 if rival else 31)


async def after(seconds, function, *args):
    await anyio.sleep(seconds)
    await function(*args)


@pytest.mark.parametrize(("max_wait", "advice"), [(5, 30), (None, 3600)])
async def test_a_long_hold_fails_at_once_so_that_a_fallback_can_act(max_wait, advice):
    first = Timed((1, RateLimitError(retry_after=advice)))
    agent = limited(first, ModelFallback(Timed()), max_concurrent=1, max_wait=max_wait)
    assert await run_all(agent, 4) == ["ok"] * 4
    assert (len(first.starts), anyio.current_time()) == (1, near(1))


async def test_limits_on_some_tools_and_on_a_function():
    starts = []

    async def search() -> None:
        starts.append(anyio.current_time())

    tools = [tool(search), tool(search, name="free")]
    calls = [call(name, str(n)) for n, name in enumerate(["search", "free"] * 2)]
    stack = [RateLimit(requests_per_minute=6, tools=["search"])]
    await scripted(calls, "done", tools=tools, middleware=stack).run("Hi")
    paced = with_middleware(RateLimit(requests_per_minute=6, tools="*"))(search)
    await paced()
    await paced()
    assert starts == near([0, 0, 0, 10, 10, 20])


async def test_a_used_limit_is_pickled_and_divided_for_other_processes():
    whole = RateLimit(requests_per_minute=60, tokens_per_minute=9000, max_concurrent=7)
    await run_all(Agent(Timed(RateLimitError(retry_after=99)), middleware=[whole]), 1)
    part = pickle.loads(pickle.dumps(whole)).divided(3)
    model = Timed((10, "ok"))
    await run_all(Agent(model, middleware=[part]), 3)
    assert model.starts == near([0, 3, 10])
    with pytest.raises(BadRequestError, match="more than 3000"):
        await Agent(model, middleware=[part]).run("word " * 3000)


class Provider(FunctionModel):
    """Refuses what is over its `rate` a second, or its `cap` at once."""

    def __init__(self, latency, *, rate=math.inf, cap=math.inf, whole_seconds=False):
        super().__init__(self._answer)
        self.latency, self.rate, self.cap, self.whole_seconds = latency, rate, cap, whole_seconds
        self.in_flight = self.throttled = self.full_at = 0
        self.random = random.Random(1)

    async def _answer(self, request):
        await anyio.sleep(0.002)
        now = anyio.current_time()
        full_at = max(self.full_at, now) + 1 / self.rate
        wait = self.latency if self.in_flight >= self.cap else full_at - now - 1
        if wait > 0:
            self.throttled += 1
            await anyio.sleep(0.002)
            raise RateLimitError(retry_after=math.ceil(wait) if self.whole_seconds else wait)
        self.full_at, self.in_flight = full_at, self.in_flight + 1
        await anyio.sleep(self.latency * self.random.uniform(0.5, 1.5))
        self.in_flight -= 1
        return "ok"


async def keep_busy(agent, runs):
    left = iter(range(runs))

    async def work():
        for _ in left:
            await agent.run("Hi")

    async with anyio.create_task_group() as group:
        for _ in range(100):
            group.start_soon(work)


@pytest.mark.parametrize(
    "options",
    [
        {"latency": 0.05, "rate": 10},  # even one call at a time is too many
        {"latency": 2, "rate": 10, "whole_seconds": True},
        {"latency": 1, "cap": 12},
    ],
)
async def test_an_unknown_limit_is_found(options):
    model = Provider(**options)
    await keep_busy(limited(model, ModelRetry(9), adaptive=True), 1000)
    assert 1000 / anyio.current_time() > 0.8 * min(model.rate, model.cap / model.latency)
    assert 0 < model.throttled < 50


async def test_a_limit_that_is_lifted_is_left_behind_up_to_max_concurrent():
    model = Provider(1, cap=2)
    agent = limited(model, ModelRetry(9), adaptive=True, max_concurrent=30)
    await keep_busy(agent, 100)
    model.cap, model.throttled = 30, 0
    await keep_busy(agent, 700)
    start = anyio.current_time()
    await keep_busy(agent, 300)
    assert anyio.current_time() - start < 15 and not model.throttled
