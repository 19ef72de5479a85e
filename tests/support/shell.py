"""Running commands through an agent that has a `Shell`."""

import os
import shutil

import psutil
import pytest

from support.agents import call, results, scripted

needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="bwrap is not installed")


def commands(*lines):
    return [call("shell", str(n), command=line) for n, line in enumerate(lines)]


async def run_all(shell, *lines):
    agent = scripted(*commands(*lines), "done", middleware=[shell])
    return results((await agent.run("go")).messages)


class Sleepers:
    """Processes that a test can find from outside any sandbox, by how long they sleep."""

    def __init__(self):
        self.command = f"sleep 100.{int.from_bytes(os.urandom(6))}"

    def alive(self):
        wanted = self.command.split()
        return [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == wanted]
