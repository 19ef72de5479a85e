import anyio
import pytest

from enfold import Agent, StoreError
from enfold.stores import MemoryStore, open_store
from enfold.testing import FunctionModel

pytestmark = pytest.mark.anyio


async def test_a_record_is_swapped_only_from_its_present_value(any_store):
    name = "a\0'\ud800" * 1000
    async with any_store as store:
        assert await store.swap_record(name, None, b"")
        assert not await store.swap_record(name, None, b"2")
        assert await store.swap_record(name, b"", b"3")
        assert (await store.read_record(name), await store.read_record("a")) == (b"3", None)
        assert await store.swap_record(name, b"3", None, erase=True)
        assert (await store.read_record(name), await store.threads()) == (None, [])


async def test_replicas_lose_no_change(location):
    async def add(store):
        while True:
            old = await store.read_record("a")
            if await store.swap_record("a", old, (old or b"") + b"x"):
                return

    async with open_store(location) as one, open_store(location) as other:
        async with anyio.create_task_group() as tasks:
            for store in [one, other] * 8:
                tasks.start_soon(add, store)
        assert await one.read_record("a") == b"x" * 16


async def test_a_full_memory_store_refuses_records_and_evicts_none():
    store = MemoryStore(max_threads=1, max_bytes=2000)
    assert await store.swap_record("a", None, b"x" * 1000)
    for thread_id in "123":
        await Agent(FunctionModel(lambda _: "Hi."), store=store).run("Hi", thread_id=thread_id)
    with pytest.raises(StoreError, match="max_bytes"):
        await store.swap_record("b", None, b"x" * 1000)
    assert await store.swap_record("a", b"x" * 1000, None)
    assert await store.swap_record("b", None, b"x" * 1000)
