"""Real processes are killed, and another takes over."""

from collections import Counter

import anyio
import pytest

from enfold.actors import Actors, MessageParkedError
from enfold.stores import open_store
from support.actors import said
from support.crashing_actors import (
    MAIL,
    crash_at_each_commit,
    poisoned_agent,
    restart_until_well,
)
from support.durable import child, effects, make_agent, report

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("anyio_backend", "location"),
    [
        ("trio", "sqlite"),
        pytest.param("asyncio", "postgres", marks=pytest.mark.slow),
        pytest.param("asyncio", "sqlite", marks=pytest.mark.slow),
        pytest.param("trio", "postgres", marks=pytest.mark.slow),
    ],
    indirect=True,
)
async def test_a_kill_at_each_commit_loses_doubles_and_reorders_nothing(
    location, tmp_path, anyio_backend_name
):
    log, seen = tmp_path / "effects", set()
    with child(crash_at_each_commit, location, log, anyio_backend_name) as process:
        killed = await anyio.to_thread.run_sync(report, process)
    assert killed >= 25

    async with open_store(location) as store:
        for name in map(str, range(killed)):
            agent, texts = make_agent(store, log).replace(name=name), [text for text, _ in MAIL]
            accepted = dict(effects(log, f"receipts {name}"))
            async with Actors(agent) as actors:
                for receipt_id in accepted.values():
                    assert (await actors.result(receipt_id)).status == "done"
                assert (await said(agent, name))[: len(accepted)] == [*accepted]
                for text in texts:  # as a sender does that got no answer
                    await actors.tell(name, text, key=text)
            assert await said(agent, name) == texts
            assert (await agent.threads.get(name)).status == "done"
            ran = Counter(label for label, _ in effects(log, name))
            assert all(count == 1 or label == "look_up 0" for label, count in ran.items())
            results = [one for one in await agent.history(name) if one.role == "tool"]
            assert all(ran[one.text.removeprefix("did ")] for one in results if not one.is_error)
            seen |= {len(accepted), *("unknown" for one in results if one.is_error)}
    assert seen >= {0, 3, "unknown"}  # The kills did land in the windows that matter.


@pytest.mark.parametrize(
    ("anyio_backend", "location"),
    [("asyncio", "sqlite"), pytest.param("trio", "postgres", marks=pytest.mark.slow)],
    indirect=True,
)
async def test_a_message_that_keeps_killing_is_parked_and_can_be_retried(
    location, anyio_backend_name
):
    with child(restart_until_well, location, anyio_backend_name) as process:
        assert await anyio.to_thread.run_sync(report, process) == 5
    agent, failures = poisoned_agent(location, kills=False), []
    [parked] = await agent.threads.mail()
    assert (parked.status, parked.messages[0].text) == ("parked", "poison")
    assert [one.text for one in await agent.history("u")] == ["bystander", "ok"]
    assert await said(agent, "t") == ["poison", "behind"]
    async with Actors(agent, on_error=failures.append) as actors:
        with pytest.raises(MessageParkedError, match=r"actors\.retry"):
            await actors.result(parked.id)
        await actors.retry(parked.id)
        assert (await actors.result(parked.id)).messages[-2].text == "parsed"
    assert (await agent.threads.mail(), failures) == ([], [])
