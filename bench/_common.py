"""What the benchmarks share: verdicts, child processes and CPU timing."""

import json
import os
import subprocess
import sys
import time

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


async def cpu_per_call(function, seconds):
    """The mean CPU seconds of `await function()`, called for about `seconds` of CPU."""
    calls, count, start = 0, 1, time.process_time()
    while (spent := time.process_time() - start) < seconds:
        for _ in range(count):
            await function()
        calls += count
        count = min(count * 2, 64) if spent < seconds / 8 else count
    return spent / calls
