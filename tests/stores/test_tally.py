import time
from datetime import UTC, datetime, timedelta

import anyio
import pytest

from enfold.stores import MemoryStore, Tally, open_store
from support.stores import run_sql

pytestmark = pytest.mark.anyio


async def test_replicas_take_no_more_than_the_limit(location):
    taken = []

    async def take(store):
        taken.append(await Tally(store, "a").add({"n": 1, "cost": 0.1}, limits={"n": 25}))

    async with open_store(location) as one, open_store(location) as other:
        async with anyio.create_task_group() as tasks:
            for store in [one, other] * 30:
                tasks.start_soon(take, store)
        assert sum(taken) == 25
        assert await Tally(one, "a").totals() == {"n": 25, "cost": 2.5}


async def test_a_hold_keeps_others_out_until_the_next_add_or_it_lapses(any_store, monkeypatch):
    async def fits(amount):
        return await Tally(any_store, "a").add({"n": amount}, limits={"n": 10})

    async with any_store:
        holder = Tally(any_store, "a")
        assert await holder.add({"n": 1}, hold={"n": 9})
        assert not await fits(1)
        with anyio.CancelScope() as scope:
            scope.cancel()
            await holder.add({"n": 1})
        assert await fits(1)
        assert await holder.add({}, hold={"n": 7})
        assert not await fits(1)
        later = time.time() + 66
        monkeypatch.setattr(time, "time", lambda: later)
        assert await fits(7)
        assert await holder.add({"n": 0})
        assert not await fits(1)


async def test_old_periods_are_erased(location, monkeypatch):
    async with open_store(location) as store:
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: 1e9)
            await Tally(store, "a", period="day").add({"n": 1})
        await Tally(store, "b").add({"n": 1})
        await Tally(store, "a", period="day").add({"n": 1})
    assert run_sql(location, "SELECT count(*) FROM enfold_tallies") == [(2,)]


@pytest.mark.parametrize(
    ("period", "end"),
    [
        ("hour", (2, 27, 14)),
        ("day", (2, 28)),
        (timedelta(days=1), (2, 28)),
        ("week", (3, 4)),
        ("month", (3, 1)),
        (900, (2, 27, 13, 30)),
    ],
)
def test_periods_follow_the_calendar(period, end, monkeypatch):
    monkeypatch.setattr(time, "time", datetime(2030, 2, 27, 13, 20, tzinfo=UTC).timestamp)
    assert Tally(MemoryStore(), "a", period=period).resets_at == datetime(2030, *end, tzinfo=UTC)
