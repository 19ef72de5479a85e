"""One live shell: sending it a command, and telling where that command's output ends."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

import anyio
import anyio.abc
from msgspec import Struct

from enfold import run_to_end

from ._launch import Launch
from ._output import Output

_LONGEST_TRAILER = 2**14
_GONE = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


class Outcome(Struct, frozen=True):
    """No `status`: the command timed out. No `directory`: the shell did not survive it."""

    status: int | None = None
    directory: str = ""


class ShellProcess:
    """After each command the shell prints a trailer: a random marker, its status and directory."""

    def __init__(self) -> None:
        self._process: anyio.abc.Process | None = None
        self._marker = ""
        self._unread = b""

    @property
    def is_open(self) -> bool:
        return self._process is not None

    @property
    def has_exited(self) -> bool:
        return self._process is not None and self._process.returncode is not None

    async def open(self, launch: Launch, workspace: Path) -> None:
        self._marker, self._unread = os.urandom(16).hex(), b""

        async def spawn() -> None:
            self._process = await anyio.open_process(
                launch.command(workspace, self._marker),
                stderr=subprocess.STDOUT,
                cwd=workspace,
                start_new_session=True,  # Ctrl-C must not end the reaper before its work is done
            )

        await run_to_end(spawn)  # a process that has started must be known to `close`
        # Each command gets its output back from 9, even if the last one redirected it for good.
        await self._send("exec 9>&1 2>/dev/null\n")

    async def run(self, command: str, output: Output, timeout: float) -> Outcome:
        """Run a command. Unless the shell is then ready for another, it is closed."""
        # As one quoted word, no command can leave the shell waiting for the rest of it. The
        # marker is in two halves, so that no trace of this line can pass for the trailer.
        line = (
            f"command eval {shlex.quote(command)} </dev/null >&9 2>&9 9>&-; "
            f"command printf '%s%s:%d:%s\\000' {self._marker[:16]} {self._marker[16:]} "
            '"$?" "${PWD:-.}" >&9\n'
        )
        outcome = Outcome()
        try:
            with anyio.move_on_after(timeout):
                await self._send(line)
                outcome = await self._read(output)
        finally:
            if not outcome.directory:
                output.add(self._unread)
                await self.close()
        return outcome

    async def close(self) -> None:
        """End the shell and all that it started, and wait until they are gone."""
        process, self._process, self._unread = self._process, None, b""
        if process is not None:
            with suppress(ProcessLookupError):
                process.terminate()
            await run_to_end(process.aclose)  # no process may outlive a cancelled run

    async def _send(self, text: str) -> None:
        assert self._process is not None
        assert self._process.stdin is not None
        with suppress(*_GONE):  # reading finds out that the shell is gone, and why
            await self._process.stdin.send(text.encode(errors="replace"))

    async def _read(self, output: Output) -> Outcome:
        assert self._process is not None
        assert self._process.stdout is not None
        trailer = re.compile(self._marker.encode() + rb":(\d{1,3}):([^\0]*)\0")
        while (found := trailer.search(self._unread)) is None:
            output.add(self._unread[:-_LONGEST_TRAILER])  # the rest may be half of a trailer
            self._unread = self._unread[-_LONGEST_TRAILER:]
            try:
                self._unread += await self._process.stdout.receive()
            except anyio.EndOfStream:
                return Outcome(await self._process.wait())
        output.add(self._unread[: found.start()])
        self._unread = self._unread[found.end() :]
        return Outcome(int(found[1]), found[2].decode(errors="replace"))
