"""`enfold batch` from Parquet to Parquet: memory, rate against `agent.batch`, and one new row.

Rates are rows for each second of CPU time, which other work on the machine changes least. The
command's time covers all that it does, from its imports to the finished table.
"""

import argparse
import io
import json
import resource
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr
from pathlib import Path

import anyio

from _common import child, report
from enfold import Agent
from enfold.testing import FunctionModel

HERE = Path(__file__).resolve()
TIMEOUT = 900  # seconds for one run
NEW = "a row that was added"


async def answer(request):
    text = request.messages[-1].text
    if counting:
        with open(counting[0], "a") as file:
            file.write(f"{text}\n")
    return text


counting = sys.argv[4:5] if sys.argv[1:3] == ["--child", "command"] else []
agent = Agent(FunctionModel(answer))


def text_of(number):
    return f"My card has not arrived, and this is ticket {number}."


def write_input(folder, rows, new=False):
    """The new row goes in front, so that every other row moves."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    texts = [NEW] * new + [text_of(n) for n in range(rows)]
    table = pa.table({"text": texts, "length": [len(text) for text in texts]})
    pq.write_table(table, f"{folder}/in.parquet")


def is_right(folder):
    import pyarrow.parquet as pq

    given, found = (pq.read_table(f"{folder}/{name}.parquet") for name in ("in", "out"))
    return given["text"] == found["text"] == found["output"]


async def library(rows):
    async with agent.batch(map(text_of, range(rows)), concurrency=100) as items:
        async for item in items:
            assert item.error is None


def command(folder):
    from enfold_cli import main

    files = f"{folder}/in.parquet", "-o", f"{folder}/out.parquet"
    with redirect_stderr(io.StringIO()) as said:
        code = main(
            ["batch", f"{HERE}:agent", *files, "--prompt", "{text}", "--concurrency", "100"]
        )
    assert code == 0, said.getvalue()


def measured(function, *args):
    start = time.process_time()
    function(*args)
    mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"seconds": time.process_time() - start, "mib": mib}


def run_command(folder, rows, new=False):
    """Each step has a process of its own, since a child inherits its parent's peak of memory."""
    child(HERE, "--child", "write", folder, rows, int(new))
    found = child(HERE, "--child", "command", folder, *[f"{folder}/calls"] * new, timeout=TIMEOUT)
    assert child(HERE, "--child", "check", folder)
    return found


def compare(rows):
    with tempfile.TemporaryDirectory() as folder:
        small = run_command(folder, rows // 10)
    with tempfile.TemporaryDirectory() as folder:
        with ThreadPoolExecutor() as pool:  # At the same time, so that a drift in speed hits both.
            running = pool.submit(child, HERE, "--child", "library", rows, timeout=TIMEOUT)
            large, plain = run_command(folder, rows), running.result()
        again = run_command(folder, rows, new=True)
        calls = Path(folder, "calls").read_text().splitlines()
    grew, pace = large["mib"] / small["mib"], plain["seconds"] / large["seconds"]
    return [
        report(
            f"{rows:,} rows against {rows // 10:,}: {large['mib']:.0f} and {small['mib']:.0f} MiB, "
            f"{grew:.2f}x (at most 1.2x)",
            grew <= 1.2,
        ),
        report(
            f"the command and agent.batch: {rows / large['seconds']:,.0f} and "
            f"{rows / plain['seconds']:,.0f} rows/s, {pace:.0%} (at least 70%)",
            pace >= 0.7,
        ),
        report(
            f"one row added in front: {len(calls)} call(s), {again['seconds']:.0f} s, "
            f"{again['mib']:.0f} MiB (one call)",
            calls == [NEW],
        ),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    match args.child:
        case ["write", folder, rows, new]:
            found = write_input(folder, int(rows), new == "1")
        case ["check", folder]:
            found = is_right(folder)
        case ["library", rows]:
            found = measured(anyio.run, library, int(rows))
        case ["command", folder, *_]:
            found = measured(command, folder)
        case _:
            return int(not all(compare(args.rows)))
    return print(json.dumps(found))


if __name__ == "__main__":
    sys.exit(main())
