"""What the model gets back from commands, the awkward ones too."""

import pytest

from enfold import middleware_scope
from enfold_middleware import Approve, HumanInTheLoop, Shell, ShellError
from support.agents import call, results, scripted, texts
from support.shell import commands, run_all

pytestmark = pytest.mark.anyio

HOST = {"execution_policy": "host"}

CASES = {
    "printf abc": "abc",
    "echo out; echo err >&2; echo more": "out\nerr\nmore",
    "true": "[no output]",
    "echo no; (exit 3)": "no\n[exit code 3]",
    r"printf 'a\377\000b'": "a\ufffd\ufffdb",
    "echo 你好": "你好",
    'cat; read line; echo "got [$line]"': "got []",
    "cat <<'END'\nit's $here\nEND": "it's $here",
    "sleep 60 & echo started": "started",
    "echo a # a comment": "a",
    "exec >/dev/null 2>&1": "[no output]",
    "echo still here": "still here",
    "yes | head -n 1": "y",
    "mkdir sub && cd sub; X=1; f() { echo fn; }": "[no output]",
    'echo "${PWD##*/} $X $(f)"': "sub 1 fn",
}


async def test_commands_behave(place):
    got = await run_all(Shell(**place), *CASES)
    assert dict(zip(CASES, texts(got), strict=True)) == CASES
    assert [result.is_error for result in got] == ["exit code" in text for text in CASES.values()]


async def test_bad_syntax_and_tracing_leave_the_shell_in_step(place):
    broken = ["echo )", "if true; then", "echo 'open", "echo `"]
    _, *errors, _, last = await run_all(Shell(**place), "X=kept", *broken, "set -xv", "echo $X")
    assert all(error.is_error for error in errors)
    assert last.text.endswith("\nkept")


async def test_exit_is_reported_and_the_next_shell_is_set_up_again(place):
    shell = Shell(startup_commands="READY=yes", **place)
    ended, after = await run_all(shell, "X=1; sleep 60 & printf bye; exit 7", "echo $READY:$X")
    assert ended.text.startswith("bye\n[The shell ended with exit code 7")
    assert (ended.is_error, after.text) == (True, "yes:")


async def test_a_timeout_keeps_the_output_and_says_what_was_lost():
    shell = Shell(command_timeout=1, startup_commands=["READY=yes"], **HOST)
    slow, after = await run_all(shell, "X=1; cd /; printf early; sleep 60", "echo $READY:$X")
    assert slow.is_error
    assert slow.text.startswith("early\n[Timed out after 1 s")
    assert "directory, variables" in slow.text
    assert after.text == "yes:"


async def test_long_output_keeps_its_two_ends():
    shell = Shell(max_output_lines=4, max_output_bytes=100, **HOST)
    lines, wide, exact = await run_all(
        shell, "seq 200000", "printf A; head -c 5000000 /dev/zero | tr '\\0' x; printf Z", "seq 4"
    )
    assert lines.text == "1\n2\n[1,288,877 bytes of output left out]\n199999\n200000"
    assert wide.text == f"A{'x' * 49}\n[4,999,902 bytes of output left out]\n{'x' * 49}Z"
    assert exact.text == "1\n2\n3\n4"


async def test_the_environment_is_only_what_was_given(place, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "hidden")
    (seen,) = await run_all(Shell(env={"GIVEN": "it's $(text)"}, **place), "env")
    assert "GIVEN=it's $(text)" in seen.text
    assert "HOST_SECRET" not in seen.text


async def test_the_calls_of_one_reply_run_in_order():
    calls = commands(*(f"X+={n}" for n in range(6)), "echo $X")
    result = await scripted(calls, "done", middleware=[Shell(**HOST)]).run("go")
    assert results(result.messages)[-1].text == "012345"


async def test_restart_and_calls_that_cannot_run():
    script = [*commands("X=1"), call("shell", restart=True), *commands("echo [$X]", " ", "a\0b")]
    result = await scripted(*script, "done", middleware=[Shell(**HOST)]).run("go")
    _, restarted, after, blank, nul = results(result.messages)
    assert ("restarted" in restarted.text, after.text) == (True, "[]")
    assert blank.is_error
    assert nul.is_error


async def test_each_run_has_its_own_shell_and_workspace(scratch):
    child = scripted(*commands("echo [$X]; ls"), "done", name="child")
    script = [*commands("X=1; touch mine"), call("child", task="look"), *commands("echo [$X]; ls")]
    with middleware_scope(Shell(**HOST)):
        result = await scripted(*script, "done", tools=[child.as_tool()]).run("go")
    assert child.model.requests[-1].messages[-1].text == "[]"
    assert results(result.messages)[-1].text == "[1]\nmine"
    assert not [*scratch.iterdir()]


async def test_a_later_turn_is_told_that_its_shell_is_new(tmp_path):
    script = [*commands("cd /"), "done", *commands("pwd"), "done"]
    agent = scripted(*script, middleware=[Shell(tmp_path, **HOST)])
    await agent.run("one", thread_id="t")
    text = results((await agent.run("two", thread_id="t")).messages)[-1].text
    assert text.startswith("[This is a new shell, in the starting directory.")
    assert text.endswith(f"\n{tmp_path}")


@pytest.mark.parametrize("in_one_reply", [False, True])
async def test_files_and_the_directory_outlast_an_approval(scratch, in_one_reply):
    calls = commands("mkdir sub; cd sub; touch file", "ls")
    script = [calls] if in_one_reply else calls
    agent = scripted(*script, "done", middleware=[Shell(**HOST), HumanInTheLoop({"shell": True})])
    result = await agent.run("go", thread_id="t")
    for _ in calls:
        result = await agent.resume("t", {result.interrupts[0].id: Approve()})
    notice, listing = results(result.messages)[1].text.split("\n")
    assert ("new shell" in notice, listing) == (True, "file")
    assert not [*scratch.iterdir()]


async def test_shutdown_commands_run_in_the_same_shell_and_a_failure_is_logged(tmp_path, caplog):
    shell = Shell(tmp_path, shutdown_commands=["false", "echo bye >> log"], **HOST)
    await run_all(shell)
    assert not (tmp_path / "log").exists()  # a run that needs no shell starts none
    await run_all(Shell(tmp_path, shutdown_commands="echo $X >> log", **HOST), "X=kept")
    await run_all(shell, "true")
    assert (tmp_path / "log").read_text() == "kept\nbye\n"
    assert "Shutdown command 1 of Shell failed" in caplog.text


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"startup_commands": ["true", "echo why; false"]}, "Startup command 2 failed.*why"),
        ({"startup_commands": "exit 0"}, "Startup command 1 failed"),
        ({"shell_command": "/no/such/shell"}, "did not start.*/no/such/shell"),
    ],
)
async def test_a_shell_that_cannot_start_fails_the_run(options, problem):
    with pytest.raises(ShellError, match=problem):
        await run_all(Shell(**options, **HOST), "true")


async def test_cpu_and_memory_limits_are_set():
    shell = Shell(cpu_time_seconds=7, memory_bytes=2**30, **HOST)
    assert texts(await run_all(shell, "ulimit -Ht; ulimit -Hv")) == [f"7\n{2**20}"]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"execution_policy": "docker"}, "command_prefix"),
        ({"command_prefix": "docker exec"}, "lists"),
        ({"read_only_paths": ["/usr"], **HOST}, "Only the sandbox"),
        ({"command_timeout": 0}, "above zero"),
        ({"workspace_root": "/no/such/folder"}, "no folder"),
        ({"env": {"A B": "1"}, **HOST}, "'A B'"),
    ],
)
def test_bad_options_are_refused(options, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        Shell(**options)
