import anyio
import pytest

from enfold import Agent
from enfold.testing import FunctionModel
from enfold_middleware import Cache, RateLimit, RateLimitWaitError


@pytest.mark.trio
async def test_one_tenants_full_queue_does_not_fail_another(autojump_clock):
    async def slow(request):
        await anyio.sleep(10)
        return "ok"

    async def refused():
        await anyio.sleep(1)
        with pytest.raises(RateLimitWaitError):
            await agent.run("same", context="busy")

    limit = RateLimit(max_concurrent=1, max_wait=5, key=lambda request: request.run.context)
    agent = Agent(FunctionModel(slow), middleware=[Cache(), limit])
    async with agent, anyio.create_task_group() as group:
        group.start_soon(lambda: agent.run("other", context="busy"))
        group.start_soon(refused)
        await anyio.sleep(2)
        assert (await agent.run("same", context="idle")).output == "ok"
