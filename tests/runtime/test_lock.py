"""The lock that orders the runs of a thread, and the writes of a run."""

import asyncio
import random

import anyio
import pytest

from enfold._support.lock import Lock

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("seed", range(20))
async def test_one_holds_it_at_a_time_in_order_whoever_is_cancelled(seed, anyio_backend_name):
    rng, lock = random.Random(seed), Lock()
    inside, came, served, cancels, spared = [], [], [], {}, set()

    async def use(number):
        with anyio.CancelScope() as scope:
            native = anyio_backend_name == "asyncio" and rng.random() < 0.5
            cancels[number] = asyncio.current_task().cancel if native else scope.cancel
            came.append(number)
            await lock.acquire()
            try:
                inside.append(number)
                served.append(number)
                for _ in range(rng.randrange(3)):
                    await anyio.lowlevel.checkpoint()
                assert inside == [number]
            finally:
                inside.remove(number)
                lock.release()

    async def alone(number):
        """A native cancellation would stop the whole group, so it gets a task of its own."""
        if anyio_backend_name == "asyncio":
            await asyncio.wait([task := asyncio.create_task(use(number))])
            assert task.cancelled() or task.exception() is None
        else:
            await use(number)

    with anyio.fail_after(10):
        async with anyio.create_task_group() as group:
            for number in range(60):
                spared.add(number)
                group.start_soon(alone, number)
                for _ in range(rng.randrange(4)):
                    await anyio.lowlevel.checkpoint()
                if came and rng.random() < 0.4:
                    cancels[victim := rng.choice(came[-3:])]()
                    spared.discard(victim)
    assert spared <= set(served)
    assert served == [number for number in came if number in served]
    assert lock.users == 0
