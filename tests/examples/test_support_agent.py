"""The support service, as real processes on one database."""

import re
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import httpx2
import pytest

TESTS = Path(__file__).resolve().parents[1]
HELPDESK, MANAGER = {"authorization": "Bearer h"}, {"authorization": "Bearer m"}
CARD = "4111 1111 1111 1111"


@pytest.fixture(autouse=True)
def secrets(monkeypatch):
    monkeypatch.setenv("ENFOLD_SECRET_KEY", "secret")
    monkeypatch.setenv("HELPDESK_TOKEN", "h")
    monkeypatch.setenv("MANAGER_TOKEN", "m")


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(*arguments, **pipes):
            command = [sys.executable, *map(str, arguments)]
            process = stack.enter_context(subprocess.Popen(command, cwd=TESTS, text=True, **pipes))
            stack.callback(process.kill)
            return process

        start.client = lambda port: stack.enter_context(
            httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
        )
        yield start


def eventually(look):
    deadline = time.monotonic() + 30
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def deliver(replica, ticket, text):
    body, once = {"input": text, "wait": False}, {"idempotency-key": f"delivery-{ticket}"}
    response = replica.post(f"/threads/{ticket}/messages", json=body, headers=HELPDESK | once)
    assert response.status_code == 202
    return response.json()


def approval_of(replica, ticket):
    pending = replica.get("/approvals", headers=MANAGER).json()["approvals"]
    for one in (one for one in pending if one["thread_id"] == ticket):
        answers = {one["interrupts"][0]["id"]: {"type": "approve"}}
        return {"owner": one["owner"], "thread_id": ticket, "answers": answers}
    return None


def test_two_replicas_serve_the_tickets_though_one_is_killed(start, tmp_path):
    store, shop = tmp_path / "support.db", tmp_path / "shop.db"

    def replica():
        arguments = "-m", "support.support_replica", store, shop, 6, 3  # seconds
        return start(*arguments, stdout=subprocess.PIPE)

    def actions():
        with closing(sqlite3.connect(shop, timeout=30)) as db:
            return sorted(action for (action,) in db.execute("SELECT action FROM actions"))

    processes = replica(), replica()
    one, other = (start.client(int(process.stdout.readline())) for process in processes)
    for client in one, other:
        assert client.get("/approvals", headers=HELPDESK).status_code == 401

    text = f"I am ada@example.com, and paid with {CARD}. Refund me."
    assert deliver(one, "ada", text) == deliver(other, "ada", text)
    approval = eventually(lambda: approval_of(other, "ada"))
    own = one.post("/threads/ada/resume", json={"answers": approval["answers"]}, headers=HELPDESK)
    assert own.status_code == 403
    for client in one, other:  # The manager clicks twice.
        assert client.post("/approvals", json=approval, headers=MANAGER).json()["status"] == "done"

    deliver(one, "lin", "I am lin@example.com, and want my money back.")
    late = eventually(lambda: approval_of(one, "lin"))
    processes[0].kill()

    eventually(lambda: len(actions()) >= 4)
    assert other.post("/approvals", json=late, headers=MANAGER).status_code == 409
    assert actions() == [
        "email ada@example.com: Order A-1001 is refunded: $39.",
        "email ada@example.com: Reminder: ask the customer whether the refund of A-1001 has "
        "arrived.",
        "email lin@example.com: Nobody approved this call in time, so refund was not run. Do not "
        "repeat it.",
        "refund A-1001",
    ]
    ada = other.get("/threads/ada", headers=HELPDESK).json()
    assert (ada["turns"], [answer["by"] for answer in ada["answers"]]) == (2, ["manager"])
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("support.db*"))
    assert b"Refund me." in stored
    assert not re.search(rb"\w@example\.com|4111 1111", stored)


def test_the_script_names_a_secret_that_is_missing(example, monkeypatch, capsys):
    monkeypatch.delenv("MANAGER_TOKEN")
    with pytest.raises(SystemExit):
        example("support_agent.py", "--port", 0)
    assert "Set MANAGER_TOKEN" in capsys.readouterr().err


@pytest.mark.real_model
@pytest.mark.timeout(900)
def test_the_script_serves_the_embedded_model(start, tmp_path):
    script = TESTS.parent / "examples" / "support_agent.py"
    files = "--store", tmp_path / "support.db", "--shop", tmp_path / "shop.db"
    process = start(script, *files, "--port", 0, stderr=subprocess.PIPE)
    port = next(found[1] for line in process.stderr if (found := re.search(r"\.1:(\d+)", line)))
    replica = start.client(port)
    turn = f"/threads/t/turns/{deliver(replica, 't', 'Refund the order A-1002.')['id']}?wait=30"
    while (outcome := replica.get(turn, headers=HELPDESK)).status_code == 202:
        pass
    assert outcome.status_code == 200
    assert outcome.json()["usage_metadata"]["output_tokens"] > 0
