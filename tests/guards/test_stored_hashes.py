"""The store has no plain hash of a hidden value, which trying every value would undo."""

import runpy
import shutil
from hashlib import sha256
from pathlib import Path

import pytest

from enfold._run.questions import Questions
from enfold_middleware import Approve, Reject

pytestmark = pytest.mark.anyio

FIXTURES = Path(__file__).parent / "fixtures"
script = runpy.run_path(str(FIXTURES / "make_plain_hashes.py"))
build, PHONE = script["build"], script["PHONE"]


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("ENFOLD_SECRET_KEY", "secret")


async def test_a_right_guess_at_a_value_matches_nothing_in_the_store(tmp_path, monkeypatch):
    hashed, dialled = [], []

    make_id = Questions._id

    def spy(self, run, question):
        hashed.append((question, id := make_id(self, run, question)))
        return id

    monkeypatch.setattr(Questions, "_id", spy)
    agent = build(tmp_path / "db", dialled)
    result = await agent.run(PHONE, thread_id="t")
    answers = {one.id: Reject() for one in result.interrupts}
    assert (await build(tmp_path / "db", dialled).resume("t", answers)).status == "done"

    call = sha256(b'["dial",{"number":"%b"}]' % PHONE.encode()).hexdigest()[:32]
    task = sha256(f"helper/{PHONE}".encode()).hexdigest()[:16]
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir()).decode("latin-1")
    assert "declined_calls" in stored
    assert call not in stored
    assert task not in stored
    guessable = [id for question, id in hashed if call in question]
    assert guessable
    assert not [id for id in guessable if id in stored]


@pytest.mark.parametrize("first", range(2))
@pytest.mark.parametrize("old", [True, False])
async def test_questions_keep_their_ids_until_they_are_answered(tmp_path, old, first):
    path, dialled = tmp_path / "db", []
    if old:
        shutil.copy(FIXTURES / "plain_hashes.db", path)
    else:
        await build(path, dialled).run(PHONE, thread_id="t")
    ids = [one.id for one in (await build(path, dialled).threads.get("t")).interrupts]
    result = await build(path, dialled).resume("t", {ids.pop(first): Approve()})
    assert [one.id for one in result.interrupts] == ids
    assert (await build(path, dialled).resume("t", {ids[0]: Approve()})).status == "done"
    assert dialled == [PHONE, PHONE]
