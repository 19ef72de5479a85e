"""A process is killed at every step of a run with subagents, and another one resumes it."""

import pytest

from enfold.stores import open_store
from support.durable import child, crash_everywhere, effects, make_family, report, to_the_end

pytestmark = pytest.mark.anyio
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("anyio_backend", "location", "story"),
    [
        ("asyncio", "sqlite", "child"),
        pytest.param("asyncio", "sqlite", "family", marks=slow),
        pytest.param("trio", "sqlite", "family", marks=slow),
        pytest.param("asyncio", "postgres", "family", marks=slow),
        pytest.param("trio", "postgres", "family", marks=slow),
    ],
    indirect=["anyio_backend", "location"],
)
async def test_children_go_on_and_repeat_no_call(location, story, tmp_path, anyio_backend_name):
    log, deep = tmp_path / "effects", story == "family"
    with child(crash_everywhere, location, log, anyio_backend_name, story) as process:
        killed = report(process)
    assert killed >= (50 if deep else 25)

    store, labels = open_store(location), ["charge 0", "email 1", *["refund 0"] * deep]
    store.lease_wait, whole = 0, 0
    async with make_family(store, log, deep=deep) as agent:
        for thread_id in map(str, range(killed)):
            result = await to_the_end(agent, thread_id)
            assert result.output == ("re: pay+re: refund" if deep else "re: pay")
            done = [label for label, _ in effects(log, thread_id)]
            assert len(done) == len(set(done))
            whole += sorted(done) == labels
        assert len(await agent.threads.list(limit=1000)) == killed + 1
    # A call is left out only if the kill came between the mark of its start and its effect.
    assert whole >= killed * 2 // 3
