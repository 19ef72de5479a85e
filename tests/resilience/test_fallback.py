import anyio
import pytest

from enfold import (
    Agent,
    AuthError,
    BadRequestError,
    MiddlewareError,
    QuotaError,
    RateLimitError,
    RefusalError,
    ServerError,
    wrap_model_call,
)
from enfold_middleware import (
    CircuitBreaker,
    CircuitOpenError,
    ModelFallback,
    ModelRetry,
    ModelTimeoutError,
    Timeout,
)
from support.timing import Timed, near, run_all, virtual_time

pytestmark = pytest.mark.anyio
anyio_backend = virtual_time


@pytest.mark.parametrize("error", [ServerError, QuotaError, RefusalError, ConnectionError])
async def test_each_call_starts_at_the_first_model(error):
    agent = Agent(Timed(error, "first"), middleware=[ModelFallback(Timed(error), Timed("third"))])
    assert await run_all(agent, 2) == ["third", "first"]


@pytest.mark.parametrize(
    ("error", "options"),
    [(MiddlewareError, {}), (TypeError, {}), (ServerError, {"fallback_on": RefusalError})],
)
async def test_what_is_not_fallen_back_on(error, options):
    with pytest.raises(error):
        await Agent(Timed(error), middleware=[ModelFallback(Timed(), **options)]).run("Hi")


async def test_before_retry_each_model_gets_its_retries():
    first, second = Timed(ServerError), Timed(ServerError, "ok")
    await Agent(first, middleware=[ModelFallback(second), ModelRetry(jitter=False)]).run("Hi")
    assert (first.starts, second.starts) == (near([0, 1, 3]), near([3, 4]))


@pytest.mark.parametrize("other", [AuthError, ServerError])
async def test_after_retry_the_first_models_advice_is_not_lost(other):
    first, second = Timed(RateLimitError(retry_after=20), "ok"), Timed(other)
    await Agent(first, middleware=[ModelRetry(jitter=False), ModelFallback(second)]).run("Hi")
    assert (first.starts, second.starts) == (near([0, 20]), [0])


async def test_when_all_fail_the_error_names_the_others():
    agent = Agent(Timed(AuthError(model="a:b")), middleware=[ModelFallback(Timed(QuotaError))])
    with pytest.raises(QuotaError, match="a:b also failed, with AuthError"):
        await agent.run("Hi")


async def test_settings_stay_with_their_provider():
    settings = {"temperature": 0, "thinking": {"type": "enabled"}}

    @wrap_model_call
    async def think(request):
        yield request.replace(settings=settings)

    sibling, foreign = Timed(ServerError), Timed()
    foreign.provider = "other"
    await Agent(Timed(ServerError), middleware=[think, ModelFallback(sibling, foreign)]).run("Hi")
    assert sibling.requests[0].settings == settings
    assert foreign.requests[0].settings == {"temperature": 0}


async def kinds(agent, count):
    return [one if isinstance(one, str) else type(one) for one in await run_all(agent, count)]


async def test_a_circuit_opens_lets_one_trial_through_and_closes():
    model = Timed(ServerError, ServerError, (1, ServerError), (1, "ok"))
    agent = Agent(model, middleware=[CircuitBreaker(2, reset_after=30)])
    assert await kinds(agent, 3) == [ServerError, ServerError, CircuitOpenError]
    await anyio.sleep(30)
    assert await kinds(agent, 2) == [ServerError, CircuitOpenError]
    await anyio.sleep(29)
    (error,) = await run_all(agent, 1)
    assert error.retry_after == near(1)
    await anyio.sleep(1)
    assert await kinds(agent, 2) == ["ok", CircuitOpenError]
    assert await kinds(agent, 2) == ["ok", "ok"]


async def test_only_outages_in_a_row_count():
    script = [ServerError, "ok", ServerError, RateLimitError, BadRequestError, "ok"]
    assert await kinds(Agent(Timed(*script), middleware=[CircuitBreaker(2)]), 6) == script


async def test_an_old_call_that_succeeds_does_not_close_it():
    agent = Agent(Timed((5, "ok"), ServerError), middleware=[CircuitBreaker(1)])
    assert await kinds(agent, 2) + await kinds(agent, 1) == ["ok", ServerError, CircuitOpenError]


async def test_a_cancelled_trial_leaves_room_for_another():
    agent = Agent(Timed(ServerError, (5, "ok")), middleware=[CircuitBreaker(1), Timeout(model=9)])
    await run_all(agent, 1)
    await anyio.sleep(30)
    with anyio.move_on_after(1):
        await agent.run("Hi")
    assert await kinds(agent, 1) == ["ok"]


@pytest.mark.parametrize("order", [1, -1])
async def test_timeouts_open_it_in_either_order(order):
    agent = Agent(Timed((99, "late")), middleware=[CircuitBreaker(1), Timeout(model=5)][::order])
    assert await kinds(agent, 1) + await kinds(agent, 1) == [ModelTimeoutError, CircuitOpenError]


async def test_an_open_circuit_sends_calls_straight_to_the_fallback():
    first = Timed(ServerError)
    agent = Agent(first, middleware=[CircuitBreaker(3), ModelFallback(Timed()), ModelRetry()])
    await agent.run("Hi")
    start = anyio.current_time()
    assert await run_all(agent, 5) == ["ok"] * 5
    assert (len(first.starts), anyio.current_time()) == (3, near(start))
