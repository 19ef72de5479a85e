"""`enfold threads`, on a copy of the stored fixture."""

import json
import shutil
from pathlib import Path

import anyio
import pytest

from enfold import Agent, AssistantMessage
from enfold.actors import Actors, TurnCancelledError
from enfold.stores import open_store
from enfold.stores._mail import MailChanges, MailRow
from enfold.stores._mailboxes import mailboxes_of
from enfold.testing import FunctionModel, ScriptedModel
from enfold_cli import main
from support.postgres import PASSWORD, running_postgres
from support.stores import take, write

FIXTURE = Path(__file__).parents[1] / "stores" / "fixtures" / "format_1.db"


@pytest.fixture
def db(tmp_path):
    return Path(shutil.copy(FIXTURE, tmp_path))


@pytest.fixture
def threads(capsys):
    """Run the command, and return its output or, if it is meant to fail, its error."""

    def run(*words, code=0):
        assert main(["threads", *map(str, words)]) == code
        out, err = capsys.readouterr()
        return err if code else out

    return run


def ids(output):
    return [json.loads(line)["id"] for line in output.splitlines()]


def test_list_is_the_default(threads, db):
    assert threads(db) == threads("list", db) == threads("list", "--store", db)
    assert threads(db).splitlines()[:3] == [
        "STATUS      UPDATED               ENTRIES  ID",
        "done        2026-12-26T05:19:08Z       12  done",
        "paused      2026-12-26T05:19:08Z       11  paused",
    ]


def test_list_filters(threads, db):
    assert ids(threads("list", "--status", "done", db, "--json")) == ["done", "replaced"]
    assert ids(threads(db, "--json", "--prefix", "un")) == ["unfinished"]
    assert ids(threads(db, "--json", "--after", "done", "--limit", 2)) == ["paused", "replaced"]
    assert threads(db, "--prefix", "none") == ""


def test_list_goes_past_one_page_and_marks_what_runs(threads, tmp_path):
    async def fill_and_list():
        async with open_store(tmp_path / "many.db") as store:
            async with anyio.create_task_group() as group:
                for number in range(1001):
                    group.start_soon(write, store, f"{number:04}", b"x")
            await take(store, "1000")
            return await anyio.to_thread.run_sync(threads, store.path)

    rows = [line.split() for line in anyio.run(fill_and_list).splitlines()[1:]]
    assert [row[-1] for row in rows] == [f"{number:04}" for number in range(1001)]
    assert [row[0] for row in rows[-2:]] == ["done", "running"]


def test_titles_and_the_recent_order(threads, db):
    assert threads("label", db, "done", "--metadata", '{"title": "Trip"}') == '{"title": "Trip"}\n'
    assert threads(db).splitlines()[1].endswith("done  Trip")
    assert "metadata title = Trip" in threads("show", db, "done")
    rows = [json.loads(line) for line in threads(db, "--json", "--order", "recent").splitlines()]
    assert rows == sorted(rows, key=lambda row: -row["updated_at"])
    rest = threads(db, "--json", "--order", "recent", "--after", rows[0]["id"])
    assert ids(rest) == [row["id"] for row in rows[1:]]


def test_timers_and_a_running_turn_are_listed_and_cancelled(threads, tmp_path):
    db = tmp_path / "db"

    async def command(*words, code=0):
        return await anyio.to_thread.run_sync(lambda: threads(*words, code=code))

    async def scene():
        begun = anyio.Event()

        async def stuck(request):
            begun.set()
            await anyio.sleep_forever()

        async with Actors(Agent(FunctionModel(stuck), store=open_store(db))) as actors:
            timer = await actors.tell("later", "Ring.", delay=3600)
            told = [await actors.tell("t", text) for text in ("first", "second")]
            await begun.wait()
            assert ids(await command("mail", db, "--json")) == [one.id for one in told]
            assert await command("mail", db, "--parked") == ""
            assert f'{timer.id:<33}  later  "Ring."' in await command("timers", db)
            assert f'{told[1].id} waiting "second"' in await command("show", db, "t")
            assert "--turn" in await command("cancel", db, "later", code=1)
            await command("cancel", db, "later", "--turn", timer.id)
            await command("cancel", db, "t")
            for receipt in timer, *told:
                with pytest.raises(TurnCancelledError):
                    await actors.result(receipt.id)

    anyio.run(scene)
    assert ids(threads(db, "--json", "--status", "cancelled")) == ["t"]
    assert threads("timers", db) == threads("mail", db) == ""


def test_a_parked_message_is_listed_and_cancelled(threads, tmp_path):
    store = open_store(db := tmp_path / "db")

    async def park():
        async with store:
            row = await mailboxes_of(store).post(MailRow("m1", "t", "agent", b"{}", keep=60), 1)
            row.state, row.turn, row.outcome = "parked", row.id, b"{}"
            lease = await take(store, "t")
            await mailboxes_of(store).update(lease, MailChanges([row]), release=True)

    anyio.run(park)
    assert ids(threads("mail", db, "--parked", "--json")) == ["m1"]
    threads("cancel", db, "t", "--turn", "m1")
    assert threads("mail", db) == ""


def test_show(threads, db):
    shown = threads("show", db, "done")
    assert 'state    cities = ["Oslo", "Bergen"]' in shown
    assert '  -> weather {"city": "Oslo"}\n\ntool weather:\n  4 °C in Oslo' in shown
    assert "[image data:image/png" in shown
    assert '9eb23adb576f3e39: {"refund": 70}' in threads("show", "--store", db, "paused")
    assert "tool ship (error):" in threads("show", db, "unfinished")

    data = json.loads(threads("show", db, "done", "--json"))
    assert (data["turns"], data["state"]["unit"]) == (2, "°C")
    assert data["messages"][3].pop("id")
    assert data["messages"][3] == {"role": "assistant", "content": "Cold."}


def test_stored_text_cannot_drive_the_terminal(threads, db):
    text = "\x1b[2J\x9b\u202e\ruser:\nuser:"
    agent = Agent(ScriptedModel([text]), store=open_store(db))
    agent.run_sync("hi", thread_id="t", state={text: text})
    shown, as_json = threads("show", db, "t"), threads("show", db, "t", "--json")
    assert not set(shown + as_json) & set("\x1b\x9b\u202e\r")
    assert shown.splitlines().count("user:") == 1
    assert json.loads(as_json)["messages"][1]["content"] == text


def test_prune_erases_the_originals(threads, db):
    assert "Hello. Hello." not in threads("show", db, "replaced")
    assert "Hello. Hello." in threads("show", db, "replaced", "--originals")
    threads("prune", db, "replaced")
    assert "They said hello." in threads("show", db, "replaced")
    assert b"Hello. Hello." not in db.read_bytes()


def test_delete_erases_the_thread(threads, db):
    assert b"Bergen" in db.read_bytes()
    threads("delete", db, "done")
    assert ids(threads(db, "--json")) == ["paused", "replaced", "unfinished"]
    assert b"Bergen" not in db.read_bytes()


@pytest.mark.parametrize("action", ["show", "prune", "delete"])
@pytest.mark.parametrize("thread_id", ["don", "", "a\nb"])
def test_an_unknown_thread(threads, db, action, thread_id):
    assert "has no thread" in threads(action, db, thread_id, code=1)


def test_a_wrong_file_is_neither_made_nor_changed(threads, tmp_path):
    path = tmp_path / "typo.db"
    assert "There is no store" in threads(path, code=1)
    assert not path.exists()
    for content, message in ("", "is empty"), ("Buy milk.\n" * 20, "not a SQLite database"):
        path.write_text(content)
        assert message in threads(path, code=1)
        assert path.read_text() == content


@pytest.mark.parametrize(
    "words",
    ["", "show DB", "shwo DB done", "DB --limit 0", "delete DB done --prefix x", "DB --originals"],
)
def test_misuse(threads, db, words):
    assert threads(*(db if word == "DB" else word for word in words.split()), code=2)
    assert db.read_bytes() == FIXTURE.read_bytes()


def test_postgres(threads):
    with running_postgres() as server:
        assert "There is no store" in threads(server.dsn, code=1)
        Agent(ScriptedModel(["Hello."]), store=open_store(server.dsn)).run_sync("Hi", thread_id="t")
        assert ids(threads(server.dsn, "--json")) == ["t"]
        assert "assistant:\n  Hello." in threads("show", server.dsn, "t")
        threads("delete", server.dsn, "t")
        assert threads(server.dsn) == ""
        server.crash()
        assert PASSWORD not in threads(server.dsn, code=1)


def test_a_thread_whose_answer_was_cut_off_is_incomplete(threads, tmp_path):
    async def fill():
        model = ScriptedModel(["Whole.", AssistantMessage("Ha", finish_reason="length")])
        agent = Agent(model, store=open_store(str(db)))
        for id in "whole", "cut":
            await agent.run("Hi", thread_id=id)

    def listed(*options):
        lines = threads("list", db, "--json", *options).splitlines()
        return [(one["id"], one["status"]) for one in map(json.loads, lines)]

    db = tmp_path / "new.db"
    anyio.run(fill)
    assert listed() == [("cut", "incomplete"), ("whole", "done")]
    assert listed("--status", "done", "--limit", 1) == [("whole", "done")]
    assert listed("--status", "incomplete") == [("cut", "incomplete")]
    assert "incomplete (length)" in threads("show", db, "cut")
