"""What the benchmarks share: verdicts, child processes and CPU timing."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).parent
NO_TELEMETRY = {
    "AGNO_TELEMETRY": "false",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
}


def report(claim, met):
    """Print a figure with its target, and pass on whether it was met."""
    print(f"{'met   ' if met else 'MISSED'} {claim}", flush=True)
    return met


def child(*args, python=sys.executable, timeout=300, cwd=None):
    """Run Python with `args` and no telemetry, and return the JSON on its last line."""
    command = [python, *map(str, args)]
    env = os.environ | NO_TELEMETRY | {"PYTHONDONTWRITEBYTECODE": ""}  # imports are timed compiled
    done = subprocess.run(
        command, env=env, cwd=cwd, timeout=timeout, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


@contextmanager
def provider():
    """The port of `peers.provider`, in a process of its own."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-m", "peers.provider"], cwd=HERE, **pipes) as server:
        yield int(server.stdout.readline())


@contextmanager
def server(*command):
    """The URL of a child that serves on the socket whose descriptor is its last argument."""
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        process = subprocess.Popen(
            [*command, str(descriptor)],
            pass_fds=[descriptor],
            env=os.environ | NO_TELEMETRY,
            stdout=subprocess.DEVNULL,
        )
    try:
        yield url
    finally:
        process.kill()
        process.wait()


def print_table(*lines):
    """Print a Markdown table, whose first line is its head."""
    head, *body = lines
    for cells in (head, ["---"] * len(head), *body):
        print("|", " | ".join(cells), "|")
    print(flush=True)


async def cpu_per_call(function, seconds):
    """The mean CPU seconds of `await function()`, called for about `seconds` of CPU."""
    calls, count, start = 0, 1, time.process_time()
    while (spent := time.process_time() - start) < seconds:
        for _ in range(count):
            await function()
        calls += count
        count = min(count * 2, 64) if spent < seconds / 8 else count
    return spent / calls
