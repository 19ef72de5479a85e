"""Serve a simulated provider on loopback, and print its base URL. GET /stats has its counts."""

from __future__ import annotations

import argparse
import pickle
import sys
from contextlib import suppress

import anyio
import anyio.to_thread

from ._aiohttp_server import serving
from ._behaviour import Behaviour, Fault


def fault(text: str) -> tuple[Fault, float]:
    kind, _, share = text.partition("=")
    return int(kind) if kind.isdigit() else kind, float(share)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m enfold.testing", description=__doc__, argument_default=argparse.SUPPRESS
    )
    add = parser.add_argument
    add("--port", type=int, default=0, help="default: one that the system picks")
    add("--reply", help="the text of every answer; default: the last message")
    add("--latency", type=float, nargs="+", metavar="SECONDS", help="one value, or least and most")
    for name in ("chunk-delay", "retry-after", "batch-seconds", "batch-expiry"):
        add(f"--{name}", type=float, metavar="SECONDS")
    for name in ("requests-per-minute", "tokens-per-minute", "burst", "token-burst"):
        add(f"--{name}", type=float, metavar="N")
    for name in ("max-concurrent", "batch-queue", "seed"):
        add(f"--{name}", type=int, metavar="N")
    add("--faults", type=fault, nargs="+", metavar="KIND=SHARE", help="as in 503=0.1 stall=0.05")
    add("--child", action="store_true", help=argparse.SUPPRESS)
    options = vars(parser.parse_args())
    if "child" in options:
        return anyio.run(_serve_parent, pickle.load(sys.stdin.buffer))
    if len(options.get("latency", ())) == 1:
        options["latency"] *= 2
    port, faults = options.pop("port"), dict(options.pop("faults", ()))
    try:
        anyio.run(_serve, Behaviour(faults=faults, **options), port)
    except (ValueError, OverflowError, OSError) as error:
        parser.error(str(error))


async def _serve(behaviour: Behaviour, port: int) -> None:
    async with serving(behaviour, port) as port:
        print(f"http://127.0.0.1:{port}/v1", flush=True)
        await anyio.sleep_forever()


async def _serve_parent(behaviour: Behaviour) -> None:
    async with serving(behaviour) as port:
        print(port, flush=True)
        sys.stdout = sys.stderr  # nobody reads the pipe from here on
        await anyio.to_thread.run_sync(sys.stdin.buffer.read)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
