"""A mailbox has the room that a count would give, though it seldom counts."""

import random

import pytest
from msgspec import structs

from enfold.stores import Lease
from enfold.stores._mail import MailChanges, MailRow
from enfold.stores._mailboxes import mailboxes_of
from support.agents import on_asyncio

pytestmark = pytest.mark.anyio
SIZE = 4


@on_asyncio
async def test_room_and_claims_after_any_comings_and_goings(any_store):
    dice, lease, parked, refusals = random.Random(1), Lease("t"), [], 0
    async with any_store as store:
        mailboxes = mailboxes_of(store)

        async def save(row, **changes):
            row = structs.replace(row, keep=60, **changes)
            await mailboxes.update(lease, MailChanges([row]), release=False)

        await store.acquire(lease)
        for number in range(400):
            line = await mailboxes.find("due", "a", "t", 100)
            running = [row for row in line if row.state == "running"]
            action = dice.choice(["post"] * 4 + ["cancel", "take", "park", "revive"])
            if action == "post" or not line:
                row = MailRow(f"m{number}", "t", "a", on_busy=dice.choice(["queue", "steer"]))
                is_full = len(line) - max(len(running), 1) >= SIZE
                assert await mailboxes.post(row, SIZE) == ("full" if is_full else row)
                refusals += is_full
            elif action == "cancel":
                await mailboxes.stop([dice.choice(line).id], "", b"x", force=True)
            elif action == "take" and not running:
                row = dice.choice(line)
                await save(row, state="running", turn=row.id)
                _, claimed = await mailboxes.claim(lease, "a")
                pressing = {one.id for one in line if one.is_urgent} | {row.id}
                assert {one.id for one in claimed} == pressing | {one.id for one in line[:2]}
            elif action == "park":
                await save(line[0], state="parked", outcome=b"x")
                parked.append(structs.replace(line[0], state="waiting", turn=""))
            elif action == "revive" and parked:
                await mailboxes.revive(parked.pop())
    assert 20 < refusals < 180
