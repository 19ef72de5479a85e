"""Whether `enfold bench` finds costs that were planted, and keeps quiet when there are none.

It runs the command as a user does, with its default settings on one loop. The stack has built-ins
beside the planted hooks, since they are the likeliest to raise a false alarm. Each unchanged
measurement is the baseline of the next try, so no one lucky baseline decides the result.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from _common import report

APP = """
import itertools, time
from enfold import Agent, before_agent
from enfold.testing import ScriptedModel
from enfold_middleware import Logging, ModelCallLimit, PII

runs = itertools.count(1)

def burn(us):
    end = time.thread_time() + us / 1e6
    while time.thread_time() < end:
        pass

def stack(**hooks):
    planted = [before_agent(lambda state, run, f=f: f(), name=name) for name, f in hooks.items()]
    built_in = [Logging(), PII("email"), ModelCallLimit(run_limit=5)]
    return Agent(ScriptedModel([]), middleware=[*planted, *built_in])

def compute(count):
    sum(n * n for n in range(count))

def spike(us):
    if next(runs) % 100 == 0:
        burn(us)

def costing(share):
    return stack(
        spin=lambda: burn(200 * share),
        compute=lambda: compute(int(3000 * share)),
        block=lambda: time.sleep(0.001 * share),
        spike=lambda: spike(20_000 * share),
    )

usual, dearer = costing(1), costing(1.2)
blocking = stack(block=lambda: time.sleep(0.01))
"""


def bench(folder, agent, *options):
    command = [sys.executable, "-m", "enfold_cli", "bench", f"app:{agent}", "--json", *options]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    if not done.stdout:
        sys.exit(done.stderr)
    found = json.loads(done.stdout)
    assert done.returncode == bool(found["regressions"])
    return found


def accuracy(folder, loop):
    usual = bench(folder, "usual", "--loop", loop, "--save", "0.json")["loops"][loop]["hooks"]
    blocking = bench(folder, "blocking", "--loop", loop)["loops"][loop]["hooks"]
    for name, planted, found in [
        ("a spin, median", 200, usual["spin.before_agent"]["us"]["median"]),
        ("a block", 10_000, blocking["block.before_agent"]["blocked"]["us"]),
        ("a spike in every 100th run, mean", 200, usual["spike.before_agent"]["mean"]["us"]),
        ("the same, p99", 20_000, usual["spike.before_agent"]["p99"]),
    ]:
        claim = f"{loop}: {name}: {found:.0f} us for {planted} (within 10%)"
        yield report(claim, abs(found / planted - 1) <= 0.1)


def comparisons(folder, loop):
    def compare(agent, n):
        options = ["--loop", loop, "--compare", f"{n}.json", "--tolerance", "10"]
        found = bench(folder, agent, *options)
        risen = [line.split()[1] for line in found["regressions"]]
        print(f"{agent} {n + 1}, load {os.getloadavg()[0]:.1f}, risen:", *risen, flush=True)
        return found

    alarms, dearer = 0, []
    # The two kinds of try run at once, so each is also the other's noisy neighbour.
    with ThreadPoolExecutor(2) as pool:
        for n in range(20):
            if n < 10:
                dearer.append(pool.submit(compare, "dearer", n))
            unchanged = compare("usual", n)
            Path(folder, f"{n + 1}.json").write_text(json.dumps(unchanged))
            alarms += bool(unchanged["regressions"])
    for name in ("spin", "compute", "block", "spike"):
        count = sum(f" {name}." in str(one.result()["regressions"]) for one in dearer)
        yield report(f"a 20% rise of {name}: caught in {count} of 10 (9 or more)", count >= 9)
    yield report(f"no change: {alarms} alarms in 20 (none)", not alarms)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loop", choices=["asyncio", "trio"], default="asyncio")
    loop = parser.parse_args().loop
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "app.py").write_text(APP)
        return int(not all([*accuracy(folder, loop), *comparisons(folder, loop)]))


if __name__ == "__main__":
    sys.exit(main())
