"""A soak: a production stack on SQLite behind the HTTP routes, with everything going wrong.

The provider throttles, fails, stalls and cuts its streams. Clients leave midway, cancel each
other's runs and race for the same threads. Runs inside the server are cancelled at random moments.
The load comes in waves. After each, every thread is finished, checked and deleted, and the server
counts what it still holds. The first third of the waves is warm-up, for pools and caches to fill.
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

import aiohttp

from _common import report
from _soak_server import EMAIL, is_valid
from enfold import ToolCall
from enfold.testing import SimulatedProvider

SERVER = Path(__file__).with_name("_soak_server.py")
FAULTS = {429: 0.01, 500: 0.04, 503: 0.04, 400: 0.01, "cut": 0.05, "stall": 0.02, "refusal": 0.01}
PLANS = ("", "look", "look,look,crunch", "pay", "look,pay", "flaky,hang", "crunch")
ACTIONS = ["message"] * 4 + ["inside"] * 5 + ["resume"] * 2 + ["cancel", "plain", "chat"]
# What a client may be told here: done, no such thread, thread busy or paused, provider failed.
STATUSES = {200, 404, 409, 422, 429, 502, 503, 504}
STREAM_FAILED = re.compile(r'^(event: error|data: {"error")', re.MULTILINE)
THREAD = re.compile(r"w\d+-\d+")


def reply(problems, ids, body):
    """A prompt's second word lists the tools to call."""
    messages = body["messages"]
    history = [
        ([call["id"] for call in one.get("tool_calls") or ()], one.get("tool_call_id"))
        for one in messages
    ]
    problems["the provider got an invalid history"] += not is_valid(history)
    problems["the provider got an address"] += EMAIL in json.dumps(messages)
    mark, plan, *_ = f"{messages[-1]['content']} . .".split(" ")
    if messages[-1]["role"] == "user" and plan:
        return [ToolCall(f"c{next(ids)}", name, {"what": mark}) for name in plan.split(",")]
    return f"All is done, and {EMAIL} will hear of it before the day is out."


class Clients:
    def __init__(self, session, seed, problems):
        self.session, self.random, self.problems = session, random.Random(seed), problems
        self.marks, self.statuses = count(), Counter()
        self.counts = Counter(dropped=0)  # what the soak is for: none of these may stay at 0

    async def call(self, path, body=None, *, method="POST", patience=None):
        """The body of a success, or else None. After `patience` seconds the client hangs up."""
        try:
            async with (
                asyncio.timeout(patience or 60),
                self.session.request(method, path, json=body) as response,
            ):
                text = await response.text()
        except TimeoutError:
            self.counts["dropped"] += 1
            self.problems["a request hung"] += patience is None
            return None
        self.statuses[response.status] += 1
        self.problems[f"status {response.status}"] += response.status not in STATUSES
        self.problems["a client got an address"] += EMAIL in text
        served = response.status == 200 and not STREAM_FAILED.search(text)
        self.counts[f"{method} {re.sub(THREAD, 'ID', path)}"] += served
        return text if served else None

    async def act(self, threads):
        pick, chance = self.random.choice, self.random.random
        thread, mark, stream = pick([*threads]), f"m{next(self.marks)}", chance() < 0.5
        text = f"{mark} {pick(PLANS)} for {EMAIL}"
        common = f"m{self.random.randrange(40)} {pick(PLANS[:3])} please"  # these meet in the cache
        moment = 0.001 + self.random.expovariate(1 / pick([0.05, 0.4]))  # early or late in a run
        call = partial(self.call, patience=moment if chance() < 0.3 else None)
        match pick(ACTIONS):
            case "message":
                answer = await call(
                    f"/threads/{thread}/messages", {"input": text, "stream": stream}
                )
                if answer and (not stream or "event: end" in answer):
                    threads[thread].append(mark)
            case "inside":
                how, text = pick(["scope", "native", "break"]), pick([text, None])
                options = {"thread": thread, "text": text, "how": how, "after": moment}
                outcome = await self.call("/soak/run", options)
                self.counts[f"stopped inside by {how}"] += outcome == '"stopped"'
                if text and outcome == '"ended"':
                    threads[thread].append(mark)
            case "resume":
                if view := await self.call(f"/threads/{thread}", method="GET"):
                    decision = {"type": pick(["approve", "approve", "reject"])}
                    answers = {one["id"]: decision for one in json.loads(view)["interrupts"]}
                    await call(f"/threads/{thread}/resume", {"answers": answers, "stream": stream})
            case "cancel":
                self.counts["cancelled"] += "true" in (
                    await call(f"/threads/{thread}/cancel") or ""
                )
            case "plain":
                await call(pick(["/invoke", "/stream"]), {"input": common})
            case "chat":
                messages = [{"role": "user", "content": common}]
                body = {"model": "agent", "messages": messages, "stream": stream}
                await call("/v1/chat/completions", body)


async def load(port, folder, args, problems):
    samples = []
    connector = aiohttp.TCPConnector(force_close=True)  # none stays open while the server counts
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector) as session:
        clients = Clients(session, args.seed, problems)

        async def client(threads):
            for _ in range(args.actions):
                await clients.act(threads)

        for wave in range(args.waves):
            start = time.monotonic()
            threads = {f"w{wave}-{n}": [] for n in range(args.clients * 2)}
            await asyncio.gather(*(client(threads) for _ in range(args.clients)))
            problems.update(files_with_address(folder))
            async with session.post("/soak/audit", json=threads, raise_for_status=True) as response:
                found = await response.json()
            samples.append(found["holdings"])
            clients.counts.update(found["counts"], acknowledged=sum(map(len, threads.values())))
            held = "  ".join(f"{name} {value}" for name, value in samples[-1].items())
            print(f"wave {wave + 1:3}  {time.monotonic() - start:4.1f} s  {held}", flush=True)
        await clients.call("/soak/stop")
    print(f"statuses: {dict(clients.statuses)}")
    return samples, clients.counts


def files_with_address(folder):
    """Not for the server to read: closing a file would drop its process's SQLite locks."""
    for path in Path(folder).iterdir():
        with suppress(FileNotFoundError):
            if EMAIL.encode() in path.read_bytes():
                yield f"an address is in {path.name}"


def soak(loop, args):
    print(f"\n{loop}\n", flush=True)
    problems = Counter()
    provider = SimulatedProvider(
        partial(reply, problems, count()),
        latency=(0.0, 0.07),
        chunk_delay=0.002,
        retry_after=0.05,
        faults=FAULTS,
        seed=args.seed,
    )
    with provider, tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, SERVER, loop, provider.url, folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
            try:
                work = load(int(server.stdout.readline()), folder, args, problems)
                samples, counts = asyncio.run(asyncio.wait_for(work, args.limit))
                last = json.loads(server.communicate(timeout=60)[0])
            finally:
                with suppress(subprocess.TimeoutExpired):
                    server.wait(5)  # if it is dying, let it say why
                server.kill()
        stats = provider.stats()
    counts.update({f"fault {name}": stats.faults.get(str(name), 0) for name in FAULTS})
    print(f"provider: {stats.requests} requests\ncounts: {dict(sorted(counts.items()))}")
    problems.update(last["problems"])
    return judge(loop, args, samples, last, counts, +problems)


def judge(loop, args, samples, last, counts, problems):
    third = len(samples) // 3
    middle, late = samples[-2 * third : -third], samples[-third:]
    actions = third * args.clients * args.actions
    # Idle connections come and go, each holding on to the run that made it.
    # So the lows count, with some slack. Beyond that, one block for each action is a leak.
    allowed = {"blocks": 4000 + actions, "resident MB": 5, "runs": args.clients, "tasks": 0}
    allowed |= {"descriptors": 8, "threads": 4}
    never = [name for name, times in counts.items() if not times]
    verdicts = [
        report(f"{loop}: problems: {dict(problems) or 'none'}", not problems),
        report(f"{loop}: never happened: {', '.join(never) or 'nothing'}", not never),
    ]
    for name, most in allowed.items():
        was, now = (min(one[name] for one in part) for part in (middle, late))
        claim = f"{loop}: {name} {was:g} -> {now:g} over {actions} actions; at most {most} more"
        verdicts.append(report(claim, now - was <= most))
    for name in ("tasks", "descriptors"):
        was, now = last["before"][name], last["after"][name]
        verdicts.append(report(f"{loop}: {name} {was} before serving, {now} after", now <= was))
    return all(verdicts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loop", choices=["asyncio", "trio"], help="default: both")
    parser.add_argument("--waves", type=int, default=12)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--actions", type=int, default=15, help="of each client in each wave")
    parser.add_argument("--limit", type=float, default=300, help="seconds, for each loop")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.waves < 3:
        parser.error("--waves starts at 3.")
    met = [soak(loop, args) for loop in ([args.loop] if args.loop else ["asyncio", "trio"])]
    sys.exit(not all(met))
