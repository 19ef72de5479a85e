"""The `shell` tool, and the life of the one shell that a run has."""

from __future__ import annotations

import logging
import math
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal, TypeVar

import anyio
from anyio.to_thread import run_sync

from enfold import AgentFlow, AgentRequest, Middleware, Run, Tool, ToolMessage, run_to_end

from .._options import check_count, check_numbers
from . import _workspace
from ._launch import Launch, ShellError, find_bubblewrap
from ._output import Output
from ._process import Outcome, ShellProcess

logger = logging.getLogger("enfold.shell")

T = TypeVar("T")

_LOST = "its directory, variables and background processes are lost"


class _Session:
    def __init__(self) -> None:
        self.process = ShellProcess()
        self.lock = anyio.Lock()  # a hook may make several attempts at once
        self.started = False
        self.home = ""  # the directory after the startup commands
        self.told = False  # whether the model knows that the last shell is gone


class Shell(Middleware):
    """Give the model a shell, which starts at its first command and ends with the run.

    By default it runs under bubblewrap, where it can write only to `workspace_root` (else a
    temporary folder) and has no network. `execution_policy="host"` runs it with no sandbox.
    `command_prefix` runs it through another program, such as `["docker", "exec", "-i", "box"]`.
    It inherits no environment: `env` is what it gets.
    """

    def __init__(
        self,
        workspace_root: str | os.PathLike[str] | None = None,
        *,
        execution_policy: Literal["sandbox", "host"] = "sandbox",
        command_prefix: Sequence[str] = (),
        network: bool = False,
        read_only_paths: Sequence[str | os.PathLike[str]] = (),
        env: Mapping[str, str] | None = None,
        startup_commands: str | Sequence[str] = (),
        shutdown_commands: str | Sequence[str] = (),
        shell_command: str | Sequence[str] = "/bin/bash",
        command_timeout: float = 30,
        startup_timeout: float = 30,
        termination_timeout: float = 10,
        max_output_lines: int = 400,
        max_output_bytes: int = 30_000,
        cpu_time_seconds: int | None = None,
        memory_bytes: int | None = None,
        max_tmp_bytes: int | None = 256 * 2**20,
        tool_name: str = "shell",
        tool_description: str | None = None,
    ) -> None:
        if execution_policy not in ("sandbox", "host"):
            raise ValueError(
                'execution_policy is "sandbox" or "host". For a container, pass command_prefix.'
            )
        if isinstance(command_prefix, str) or isinstance(read_only_paths, str | os.PathLike):
            raise TypeError("command_prefix and read_only_paths are lists. Put it in one.")
        sandboxed = execution_policy == "sandbox" and not command_prefix
        if read_only_paths and not sandboxed:
            raise ValueError("Only the sandbox can keep read_only_paths. Leave them out.")
        if command_prefix and (cpu_time_seconds or memory_bytes):
            raise ValueError("With a command_prefix, limit CPU time and memory in the container.")
        check_numbers(command_timeout=command_timeout, none=False)
        check_numbers(startup_timeout=startup_timeout, termination_timeout=termination_timeout)
        check_numbers(cpu_time_seconds=cpu_time_seconds, memory_bytes=memory_bytes)
        check_count("max_output_lines", max_output_lines, 2)
        check_count("max_output_bytes", max_output_bytes, 2)
        if max_tmp_bytes is not None:
            check_count("max_tmp_bytes", max_tmp_bytes, 1)
        if os.name != "posix":
            raise ShellError("Shell needs a POSIX system. On Windows, run enfold under WSL.")
        self.workspace_root = None if workspace_root is None else Path(workspace_root).resolve()
        if self.workspace_root is not None and not self.workspace_root.is_dir():
            raise ValueError(f"workspace_root {self.workspace_root} is no folder. Create it first.")
        self.startup_commands = _listed(startup_commands)
        self.shutdown_commands = _listed(shutdown_commands)
        self.command_timeout, self.startup_timeout = command_timeout, startup_timeout
        self.termination_timeout = termination_timeout
        self.max_output_lines, self.max_output_bytes = max_output_lines, max_output_bytes
        self._exports = _exports(env or {})
        self._launch = Launch(
            shell=_listed(shell_command),
            bubblewrap=find_bubblewrap() if sandboxed else None,
            prefix=tuple(command_prefix),
            network=network,
            read_only=[os.path.abspath(path) for path in read_only_paths],
            cpu_seconds=math.ceil(cpu_time_seconds or 0),
            memory_bytes=int(memory_bytes or 0),
            tmp_bytes=max_tmp_bytes,
        )
        self._tool_name = tool_name
        self._directory_key = f"{tool_name}_directory"
        description = tool_description or (
            "Run a command in a persistent shell, which keeps its directory and variables from "
            f"call to call. A command gets no input, and is stopped after {command_timeout:g} s: "
            "run longer work in the background, with its output sent to a file."
            + (" There is no network." if sandboxed and not network else "")
        )
        self.tools = [Tool(self._shell, name=tool_name, description=description, run_alone=True)]

    async def wrap_agent(self, request: AgentRequest) -> AgentFlow:
        run, paused = request.run, False
        session = run.locals[self] = _Session()
        try:
            paused = (yield request).status == "paused"
        finally:
            # A cancelled run must leave no process and no folder behind.
            await run_to_end(self._end, session, run, paused)

    async def _shell(self, run: Run, command: str = "", restart: bool = False) -> ToolMessage:
        """Run a command.

        Args:
            command: The command line.
            restart: Start over in a new shell first.
        """
        if "\0" in command or not (command.strip() or restart):
            return ToolMessage("Give a command with no NUL in it, or restart=true.", is_error=True)
        if (session := run.locals.get(self)) is None:
            raise ShellError("The shell's tool needs its hooks. Put Shell among the middleware.")
        async with session.lock:
            if restart or session.process.has_exited:
                await session.process.close()
            notice = "" if session.process.is_open else await self._start(session, run, restart)
            if not command.strip():
                return ToolMessage(notice)
            output = self._output()
            outcome = await session.process.run(command, output, self.command_timeout)
            session.told = not outcome.directory
            self._remember(run, "" if outcome.directory == session.home else outcome.directory)
        text = output.text().removesuffix("\n")
        parts = filter(None, (notice, text, self._status_line(outcome)))
        return ToolMessage("\n".join(parts) or "[no output]", is_error=outcome.status != 0)

    def _output(self) -> Output:
        return Output(self.max_output_bytes, self.max_output_lines)

    def _status_line(self, outcome: Outcome) -> str:
        if outcome.status is None:
            return (
                f"[Timed out after {self.command_timeout:g} s. The shell was ended: {_LOST}. "
                "The next command gets a new one.]"
            )
        if not outcome.directory:
            return (
                f"[The shell ended with exit code {outcome.status}: {_LOST}. "
                "The next command gets a new one.]"
            )
        return f"[exit code {outcome.status}]" if outcome.status else ""

    async def _start(self, session: _Session, run: Run, restart: bool) -> str:
        """Open a shell, and return what the model must know of the one before."""
        again, session.started = session.started, True
        await self._open(session, run, self.startup_timeout)
        for number, command in enumerate(self.startup_commands, 1):
            what = f"Startup command {number} failed"
            await self._run_checked(session, command, self.startup_timeout, what, "Correct it.")
        if again or restart:
            self._remember(run, "")
            return "" if session.told and not restart else f"[The shell was restarted: {_LOST}.]"
        # A pause ends the shell, so under approvals each command may get a new one. Go back to the
        # directory that the model believes it is in.
        owner, directory = run.state.get(self._directory_key) or ("", "")
        place = "the starting directory"
        if owner == run.id:
            back = f"cd {shlex.quote(directory)}"
            if (await session.process.run(back, self._output(), self.startup_timeout)).status == 0:
                place = directory
            elif not session.process.is_open:
                return await self._start(session, run, restart)
        elif not self._was_called(run):
            return ""
        return f"[This is a new shell, in {place}. Variables and background processes are lost.]"

    async def _open(self, session: _Session, run: Run, timeout: float) -> None:
        workspace = self.workspace_root or await _on_disk(_workspace.make, self._owner(run))
        try:
            await session.process.open(self._launch, workspace)
        except OSError as error:
            raise ShellError(f"The shell did not start: {error}. Check workspace_root.") from error
        advice = "Check shell_command and command_prefix."
        if self._launch.bubblewrap is not None:
            advice = (
                "The sandbox needs user namespaces, and shell_command must exist inside it. With "
                "a bubblewrap that is setuid or older than 0.8, pass max_tmp_bytes=None."
            )
        await self._run_checked(session, self._exports, timeout, "The shell did not start", advice)

    async def _run_checked(
        self, session: _Session, command: str, timeout: float, what: str, advice: str
    ) -> None:
        output = self._output()
        outcome = await session.process.run(command, output, timeout)
        if outcome.status != 0 or not outcome.directory:
            await session.process.close()
            cause = "it timed out" if outcome.status is None else f"exit code {outcome.status}"
            raise ShellError(f"{what} ({cause}). {advice} Its output: {output.text().strip()!r}")
        session.home = outcome.directory

    def _remember(self, run: Run, directory: str) -> None:
        value = [run.id, directory] if directory else None
        if run.state.get(self._directory_key) != value:
            run.update({self._directory_key: value})

    def _was_called(self, run: Run) -> bool:
        calls = (call for m in run.state["messages"] for call in getattr(m, "tool_calls", ()))
        first = next((call for call in calls if call.name == self._tool_name), run.tool_call)
        return first is not run.tool_call

    def _owner(self, run: Run) -> str:
        return f"{run.id}/{self._tool_name}"

    async def _end(self, session: _Session, run: Run, paused: bool) -> None:
        try:
            for number, command in enumerate(self.shutdown_commands if session.started else (), 1):
                try:
                    if not session.process.is_open:
                        await self._open(session, run, self.termination_timeout)
                    await self._run_checked(session, command, self.termination_timeout, "", "")
                except ShellError:  # its output has passed no guard, so it is not logged
                    logger.warning("Shutdown command %d of %s failed.", number, self.name)
        finally:
            await session.process.close()
            if self.workspace_root is None and not paused:
                await _on_disk(_workspace.remove, self._owner(run))


async def _on_disk(work: Callable[[str], T], owner: str) -> T:
    """With a limiter of its own, so that blocked sync tools cannot hold up a shell."""
    return await run_sync(work, owner, limiter=anyio.CapacityLimiter(1))


def _listed(commands: str | Sequence[str]) -> tuple[str, ...]:
    return (commands,) if isinstance(commands, str) else tuple(commands)


def _exports(env: Mapping[str, str]) -> str:
    """Sent as a command, so the values reach a container too, and no process list shows them."""
    for name, value in env.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or "\0" in str(value):
            raise ValueError(
                f"A shell cannot hold the variable {name!r}. Check its name and value."
            )
    return " && ".join(f"export {k}={shlex.quote(str(v))}" for k, v in env.items()) or ":"
