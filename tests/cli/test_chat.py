"""`enfold chat` as a real process: in a pseudo-terminal, and on a pipe."""

import contextlib
import os
import select
import subprocess
import sys
import time

import pytest

APP = """
import anyio, msgspec
from enfold import Agent, AssistantMessage, Run, ToolCall
from enfold.testing import FunctionModel
from enfold_middleware.approval import HumanInTheLoop

async def refund(amount: int, note: str = ""):
    with open("paid", "a") as file:
        print(amount, file=file)
    return f"paid {amount}"

async def confirm(run: Run):
    return [run.interrupt("Sure?", answer_type=bool), run.interrupt("How many?", answer_type=int)]

seen = set()

async def model(request):
    last = request.messages[-1]
    if last.role == "tool":
        return f"Result: {last.text}"
    if last.text in ("hang", "break") and last.text not in seen:
        seen.add(last.text)
        if last.text == "break":
            raise OSError("no luck")
        await request.run.emit("thinking")
        await anyio.sleep_forever()
    if last.text.startswith("refund"):
        note = "x" * 400 + "\\x1b[2J tail"
        amounts = last.text.split()[1:]
        calls = [ToolCall(n, "refund", {"amount": int(n), "note": note}) for n in amounts]
        return AssistantMessage(tool_calls=calls)
    if last.text == "cut":
        return AssistantMessage("Take 2", finish_reason="length")
    if last.text == "confirm":
        return ToolCall("1", "confirm", {})
    return f"re: {last.text} #{len(request.messages)} {request.run.context}"

tools = [refund, confirm]
agent = Agent(FunctionModel(model), tools=tools, middleware=[HumanInTheLoop(["refund"])])
rule = {"refund": {"allowed_decisions": ["approve", "reject"]}}
strict = agent.replace(middleware=[HumanInTheLoop(rule)])

class Count(msgspec.Struct):
    n: int

typed = Agent(FunctionModel(lambda request: '{"n": 3}'), output_type=Count)
"""
CHAT = [sys.executable, "-m", "enfold_cli", "chat"]
STORED = ["--store", "chat.db", "--thread", "t"]
MENU = "[r]espond> "


@pytest.fixture(autouse=True)
def app(tmp_path, monkeypatch):
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "paid").touch()
    monkeypatch.chdir(tmp_path)


def paid():
    with open("paid") as file:
        return file.read().split()


def piped(text, *options, agent="app:agent"):
    command = [*CHAT, agent, *options]
    return subprocess.run(command, input=text, capture_output=True, text=True, timeout=60)


class Terminal:
    def __init__(self, fd, process):
        self.fd, self.process, self.unread = fd, process, b""

    def wait_for(self, text, seconds=60):
        """What the screen showed, up to `text`."""
        while text.encode() not in self.unread:
            if not select.select([self.fd], [], [], seconds)[0]:
                raise TimeoutError(self.unread)
            self.unread += os.read(self.fd, 65536)
        shown, _, self.unread = self.unread.partition(text.encode())
        return shown.decode()

    def type(self, keys, then="\n> "):
        os.write(self.fd, keys.encode())
        return self.wait_for(then)

    def interrupt(self):
        """Press Ctrl-C, and again if it fell between readline's prompt and its wait."""
        for _ in range(10):
            time.sleep(0.05)
            with contextlib.suppress(TimeoutError):
                os.write(self.fd, b"\x03")
                return self.wait_for("\n> ", seconds=6)
        raise TimeoutError(self.unread)

    def leave(self):
        os.write(self.fd, b"\x04")
        assert self.process.wait(60) == 0


@contextlib.contextmanager
def terminal(*options, first="\n> "):
    ours, theirs = os.openpty()
    login = "import os, sys; os.login_tty(0); os.execv(sys.executable, sys.argv[1:])"
    command = [sys.executable, "-c", login, *CHAT, "app:agent", *STORED, *options]
    env = {**os.environ, "TERM": "dumb", "NO_COLOR": "1", "COLUMNS": "2000"}
    with subprocess.Popen(command, env=env, stdin=theirs) as process:
        os.close(theirs)
        try:
            screen = Terminal(ours, process)
            screen.greeting = screen.wait_for(first)
            yield screen
        finally:
            process.kill()
            os.close(ours)


def test_each_kind_of_decision():
    with terminal() as screen:
        shown = screen.type("refund 5\n", MENU)
        assert "x" * 400 + "\\u001b[2J tail" in shown  # in full, and harmless
        for unclear in "\n", "yes but less\n":
            assert "Type one of" in screen.type(unclear, MENU)
        assert paid() == []
        assert "Result: paid 5" in screen.type("y\n")
        screen.type("refund 6\n", MENU)
        assert "They said: too much" in screen.type("no too much\n")
        screen.type("refund 7\n", MENU)
        assert "Result: in cash" in screen.type("r in cash\n")
        screen.type("refund 8\n", MENU)
        assert "JSON object" in screen.type("e 3\n", MENU)
        assert "turned down" in screen.type('e {"amount": "some"}\n', MENU)
        assert "arguments> " in screen.type("e\n", '{"amount": 8')
        screen.type('\x15{"amount": 2}\n')  # Ctrl-U clears the draft
        screen.leave()
    assert paid() == ["5", "2"]


def test_a_line_typed_ahead_approves_nothing():
    with terminal() as screen:
        screen.type("refund 5\ny\n", MENU)
        assert "declined" in screen.type("n\n")
    assert paid() == []


def test_questions_wait_for_the_next_visit_and_given_answers_are_kept():
    with terminal() as screen:
        assert "2 questions" in screen.type("refund 1 2\n", MENU)
        screen.type("y\n", MENU)
        screen.leave()
    assert paid() == ["1"]
    with terminal(first=MENU) as screen:
        assert "refund 1 2" in screen.greeting
        screen.interrupt()
        assert "/discard" in screen.type("hello\n")
        assert "re: never mind" in screen.type("/discard never mind\n")
    assert paid() == ["1"]


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_ctrl_c_and_errors_end_the_turn_and_not_the_chat(loop):
    with terminal("--loop", loop) as screen:
        screen.type("hang\n", "thinking")
        assert "Stopped" in screen.interrupt()
        assert "re: hang #1" in screen.type("/resume\n")
        assert "OSError: no luck" in screen.type("break\n")
        assert "re: break #3" in screen.type("/resume\n")
        assert "nothing to resume" in screen.type("/resume\n")
        screen.leave()


def test_other_questions_are_read_by_their_type():
    with terminal() as screen:
        screen.type("confirm\n", "[n]o> ")
        screen.type("n\n", "answer> ")
        assert "does not fit" in screen.type("many\n", "answer> ")
        assert "Result: [false,3]" in screen.type("3\n").replace(", ", ",")


def test_a_pipe_gets_only_the_replies_and_the_thread_goes_on():
    first = piped("one\\\ntwo\n\n/what\n/tmp is full\n/quit\nunsent\n", *STORED, "--context", "7")
    assert (first.returncode, first.stdout) == (0, "re: one\ntwo #1 7\nre: /tmp is full #3 7\n")
    assert "/history" in first.stderr
    second = piped("three\n/history\n", *STORED)
    assert second.stdout.startswith("re: three #5 None\nuser:\n  one\n  two\n")


def test_only_the_allowed_decisions_are_offered():
    done = piped("refund 5\nr done\ny\n", agent="app:strict")
    assert "Type one of: yes, no." in done.stderr
    assert "in memory only" in done.stderr
    assert paid() == ["5"]


def test_a_script_stops_at_its_first_failure():
    done = piped("break\nrefund 5\ny\n")
    assert (done.returncode, paid()) == (1, [])


def test_a_structured_answer_is_json():
    assert piped("count\n", agent="app:typed").stdout.replace(" ", "") == '{"n":3}\n'


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        (["--thread", ""], 2, "thread id"),
        (["--context", "{"], 2, "not JSON"),
        (["--store", "app.py"], 1, "not a SQLite database"),
    ],
)
def test_bad_options_get_one_line(options, code, message):
    done = piped("hi\n", *options)
    assert (done.returncode, done.stderr.count("\n")) == (code, 1)
    assert message in done.stderr


def test_an_incomplete_answer_is_marked_and_the_chat_goes_on():
    done = piped("cut\n/history\nhello\n")
    assert (done.returncode, done.stderr.count("The answer is incomplete")) == (0, 1)
    assert "assistant (incomplete: length):\n  Take 2\nre: hello" in done.stdout


def test_a_resume_without_the_runs_context_is_explained_and_not_asked_again():
    piped("refund 5\n", *STORED, "--context", '"ada"')
    with terminal(first=MENU) as screen:
        assert "the --context that the run had" in screen.type("y\n")
        screen.leave()
    assert paid() == []
    assert "paid 5" in piped("y\n", *STORED, "--context", '"ada"').stdout
