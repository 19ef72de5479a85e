"""`enfold threads`: look into a store, and erase from it."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import get_args

import anyio
import msgspec

from enfold.stores import Status, ThreadInfo, open_store
from enfold.threads import Thread, Threads

from ._errors import CommandError, UsageError
from ._terminal import as_text, describe_message, one_line, tell

USAGE = """%(prog)s [list] STORE [--status STATUS] [--prefix TEXT] [--after ID] [--limit N] [--json]
       %(prog)s show STORE THREAD [--originals] [--json]
       %(prog)s prune STORE THREAD
       %(prog)s delete STORE THREAD"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = USAGE
    for name, meaning in {
        "ACTION": "list, show, prune (erase replaced messages) or delete (erase the thread)",
        "STORE": "a SQLite file, or a postgresql:// DSN",
        "THREAD": "a thread's id",
    }.items():
        # With nargs="?" instead, argparse would allow no option between two of these.
        parser.add_argument("words", action="append", metavar=name, help=meaning).required = False
    parser.add_argument("--store", help="another way to give STORE")
    parser.add_argument("--json", action="store_true", help="print one JSON object per thread")
    listing = parser.add_argument_group("list")
    listing.add_argument("--status", choices=get_args(Status), help="only threads in this state")
    listing.add_argument("--prefix", default="", metavar="TEXT", help="only ids that start so")
    listing.add_argument("--after", default="", metavar="ID", help="start after this id")
    listing.add_argument("--limit", type=int, metavar="N", help="stop after N threads")
    parser.add_argument_group("show").add_argument(
        "--originals", action="store_true", help="include messages that were trimmed or summarized"
    )


def main(args: argparse.Namespace) -> int:
    words = args.words or []
    action = words.pop(0) if words and words[0] in ("list", *_ACTIONS) else "list"
    if args.store is not None:
        words.insert(0, args.store)
    if len(words) != (1 if action == "list" else 2):
        raise UsageError(  # the words are not quoted, since a DSN may hold a password
            "Write `enfold threads list STORE`, or `enfold threads show|prune|delete STORE THREAD`."
        )
    if action != "list" and (args.status or args.prefix or args.after or args.limit is not None):
        raise UsageError("--status, --prefix, --after and --limit go with `list` only.")
    if action != "show" and args.originals:
        raise UsageError("--originals goes with `show` only.")
    if args.limit is not None and args.limit < 1:
        raise UsageError("--limit must be at least 1.")
    anyio.run(_run, action, args, *words)
    return 0


async def _run(action: str, args: argparse.Namespace, location: str, thread_id: str = "") -> None:
    async with open_store(location, create=False) as store:
        threads = Threads(store)
        if action == "list":
            await _list(threads, args)
            return
        first = await threads.list(prefix=thread_id, limit=1)
        if not first or first[0].id != thread_id:
            raise _no_such_thread(thread_id)
        await _ACTIONS[action](threads, thread_id, args)


async def _list(threads: Threads, args: argparse.Namespace) -> None:
    after, shown, most = args.after, 0, args.limit or sys.maxsize
    while page := await threads.list(
        status=args.status, prefix=args.prefix, after=after, limit=min(most - shown, 1000)
    ):
        if not shown and not args.json:
            print(f"{'STATUS':<10}  {'UPDATED':<20}  {'ENTRIES':>7}  ID")
        for info in page:
            print(_json(info) if args.json else _row(info))
        after, shown = page[-1].id, shown + len(page)
    if not shown:
        tell("No threads.")


async def _show(threads: Threads, thread_id: str, args: argparse.Namespace) -> None:
    thread = await threads.get(thread_id)
    if thread is None:
        raise _no_such_thread(thread_id)
    if args.originals:
        thread = msgspec.structs.replace(thread, messages=await threads.originals(thread_id))
    print(_json(thread) if args.json else "\n".join(_describe(thread)))


async def _prune(threads: Threads, thread_id: str, args: argparse.Namespace) -> None:
    await threads.prune(thread_id)
    tell(f"Pruned {one_line(thread_id)}.")


async def _delete(threads: Threads, thread_id: str, args: argparse.Namespace) -> None:
    await threads.delete(thread_id)
    tell(f"Deleted {one_line(thread_id)}.")


_ACTIONS = {"show": _show, "prune": _prune, "delete": _delete}


def _no_such_thread(thread_id: str) -> CommandError:
    return CommandError(f"The store has no thread {thread_id!r}. `enfold threads list` names them.")


def _json(value: ThreadInfo | Thread) -> str:
    # Unlike msgspec, json escapes all that a terminal or an ASCII locale could trip on.
    return json.dumps(msgspec.to_builtins(value))


def _when(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _row(info: ThreadInfo) -> str:
    status = "running" if info.leased else info.status
    return f"{status:<10}  {_when(info.updated_at)}  {info.entries:>7}  {one_line(info.id)}"


def _describe(thread: Thread) -> Iterator[str]:
    yield f"thread   {one_line(thread.id)}"
    if thread.agent is not None:
        yield f"agent    {one_line(thread.agent)}"
    yield f"status   {thread.status}"
    yield f"turns    {thread.turns}"
    yield f"updated  {_when(thread.updated_at)}"
    for key, value in thread.state.items():
        yield f"state    {one_line(f'{key} = {as_text(value)}')}"
    for interrupt in thread.interrupts:
        yield f"waiting  {one_line(f'{interrupt.id}: {as_text(interrupt.payload)}')}"
    for message in thread.messages:
        yield ""
        yield from describe_message(message)
