"""Nothing that a shell started outlives its run."""

import asyncio
import os
import subprocess
import sys
from contextlib import suppress

import anyio
import psutil
import pytest

from enfold import before_model, task_group, wrap_tool_call
from enfold_middleware import Shell
from support.agents import on_asyncio, results, scripted
from support.shell import commands, run_all

pytestmark = pytest.mark.anyio


def tree(sleepers):
    """Four processes: a job, an orphan, a daemon, and one that ignores signals."""
    one = sleepers.command
    return f"{one} & ({one} &); (setsid {one} &); (trap '' TERM HUP; exec {one}) &"


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.02)


@pytest.mark.parametrize("fails", [False, True])
async def test_the_tree_ends_with_the_run(place, sleepers, fails):
    @before_model
    async def once_they_run(state, run):
        if run.step == 2:
            await until(lambda: len(sleepers.alive()) == 4)

    last = KeyError() if fails else "done"
    agent = scripted(*commands(tree(sleepers)), last, middleware=[Shell(**place), once_they_run])
    before = psutil.Process().children()
    with suppress(KeyError):
        await agent.run("go")
    assert len(agent.model.requests) == 2
    assert not sleepers.alive()
    assert psutil.Process().children() == before


async def test_the_tree_and_the_workspace_end_on_cancellation(place, sleepers, scratch):
    line = f"mkdir a; touch a/b; chmod 500 a; {tree(sleepers)} {sleepers.command}"
    agent = scripted(*commands(line), middleware=[Shell(**place)])
    async with task_group() as group:
        group.start_soon(agent.run, "go")
        await until(lambda: len(sleepers.alive()) == 5)
        group.cancel_scope.cancel()
    assert not sleepers.alive()
    assert not [*scratch.iterdir()]


@on_asyncio
async def test_repeated_native_cancellation_leaves_nothing(sleepers):
    shell = Shell(execution_policy="host")
    agent = scripted(*commands(f"{tree(sleepers)} wait"), middleware=[shell])
    task = asyncio.create_task(agent.run("go"))
    await until(lambda: len(sleepers.alive()) == 4)
    while task.cancel():
        await asyncio.sleep(0)
    assert task.cancelled()
    assert not sleepers.alive()


async def test_a_call_that_a_hook_cuts_short_ends_its_shell_and_the_model_is_told(sleepers):
    @wrap_tool_call
    async def impatient(request, handler):
        if request.run.step > 1:
            return await handler(request)
        async with task_group() as group:
            group.start_soon(handler, request)
            await until(sleepers.alive)
            group.cancel_scope.cancel()
        assert not sleepers.alive()
        return await handler(request.replace(tool_call=commands("echo next")[0]))

    shell = Shell(execution_policy="host")
    agent = scripted(*commands(sleepers.command), "done", middleware=[shell, impatient])
    (result,) = results((await agent.run("go")).messages)
    assert result.text.startswith("[The shell was restarted")
    assert result.text.endswith("\nnext")


@on_asyncio
async def test_the_tree_ends_when_the_agents_process_is_killed(sleepers, tmp_path):
    program = (
        "import sys; from enfold import *; from enfold.testing import *\n"
        "from enfold_middleware import Shell\n"
        "model = ScriptedModel([ToolCall('1', 'shell', {'command': sys.argv[1]})])\n"
        "Agent(model, middleware=[Shell('.', execution_policy='host')]).run_sync('go')"
    )
    command = [sys.executable, "-c", program, f"{tree(sleepers)} wait"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        try:
            await until(lambda: len(sleepers.alive()) == 4)
        finally:
            process.kill()
    await until(lambda: not sleepers.alive())


async def test_commands_end_on_the_far_side_of_a_prefix(sleepers, tmp_path):
    """As with a container, the shell is no descendant of the client that the prefix starts."""
    for name in ("args", "in", "out"):
        os.mkfifo(tmp_path / name)
    client = "printf '%s\\0' \"$@\" > args; cat out & exec cat > in"
    server = "mapfile -d '' words < args; exec \"${words[@]}\" < in > out"
    shell = Shell(tmp_path, command_prefix=["bash", "-c", client, "client"])
    with subprocess.Popen(["bash", "-c", server], cwd=tmp_path, start_new_session=True) as far:
        try:
            async with task_group() as group:
                group.start_soon(run_all, shell, sleepers.command)
                await until(sleepers.alive)
                assert far.pid in [parent.pid for parent in sleepers.alive()[0].parents()]
                group.cancel_scope.cancel()
            await until(lambda: not sleepers.alive())
        finally:
            far.kill()
