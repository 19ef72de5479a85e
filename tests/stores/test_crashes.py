"""A process is killed at every step of a run, and another one resumes it."""

from collections import Counter

import pytest

from enfold.errors import ThreadNotFoundError
from enfold.stores import open_store
from support.durable import child, crash_everywhere, effects, make_agent, report

pytestmark = pytest.mark.anyio

ROLES = ["user", "assistant", "tool", "tool", "tool", "assistant", "tool", "assistant"]


@pytest.mark.parametrize(
    ("anyio_backend", "location"),
    [
        ("asyncio", "postgres"),
        ("trio", "sqlite"),
        pytest.param("asyncio", "sqlite", marks=pytest.mark.slow),
        pytest.param("trio", "postgres", marks=pytest.mark.slow),
    ],
    indirect=True,
)
async def test_no_tool_runs_twice_wherever_the_process_dies(location, tmp_path, anyio_backend_name):
    log = tmp_path / "effects"
    with child(crash_everywhere, location, log, anyio_backend_name) as process:
        killed = report(process)
    assert killed >= 20

    store, seen = open_store(location), set()
    store.lease_wait = 0  # the dead holders' leases have an hour left
    async with make_agent(store, log) as agent:
        unfinished = await agent.threads.list(status="unfinished")
        assert len(unfinished) >= killed - 4  # the others died before or after all their writes
        for thread_id in map(str, range(killed)):
            try:
                result = await agent.resume(thread_id)
            except ThreadNotFoundError:
                assert not effects(log, thread_id)
                seen.add("nothing recorded")
                continue
            messages = await agent.history(thread_id)
            assert messages == result.messages
            assert [message.role for message in messages] == ROLES
            assert result.output == "re: order"

            ran = Counter(label for label, _ in effects(log, thread_id))
            calls = [*messages[1].tool_calls, *messages[5].tool_calls]
            for call, answer in zip(calls, [*messages[2:5], messages[6]], strict=True):
                label = f"{call.name} {call.args['step']}"
                assert answer.tool_call_id == call.id
                if answer.is_error:
                    assert "outcome unknown" in answer.text
                    assert call.name != "look_up"
                    assert label not in result.state
                else:
                    assert (answer.text, result.state[label]) == (f"did {label}", "done")
                    assert ran[label] >= 1
                assert ran[label] <= (2 if call.name == "look_up" else 1)
                seen.add((call.name, "unknown" if answer.is_error else "known", ran[label]))
            assert len(set(effects(log, thread_id))) == len(ran)  # a repeat has the same key

    # The kills did land in the windows that matter.
    assert seen >= {
        "nothing recorded",
        ("charge", "unknown", 0),
        ("charge", "unknown", 1),
        ("charge", "known", 1),
        ("look_up", "known", 2),
    }
