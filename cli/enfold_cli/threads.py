"""`enfold threads`: look into a store's threads and mail, and change or erase them."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain
from typing import Any, get_args

import anyio
import msgspec

from enfold import StoreFormatError
from enfold.actors import Mail
from enfold.stores import Status, ThreadInfo, open_store
from enfold.threads import Thread, Threads

from ._arguments import json_of
from ._errors import CommandError, UsageError
from ._terminal import as_text, describe_message, one_line, tell

USAGE = """%(prog)s [list] STORE [--status STATUS] [--prefix TEXT] [--order ORDER] [--after ID]
       %(prog)s show STORE THREAD [--originals]
       %(prog)s mail STORE [THREAD] [--parked]
       %(prog)s timers STORE [THREAD]
       %(prog)s cancel STORE THREAD [--turn ID]
       %(prog)s label STORE THREAD --metadata JSON
       %(prog)s prune STORE THREAD
       %(prog)s delete STORE THREAD"""

_STATUSES = (*get_args(Status), "incomplete")
_OPTIONS_OF = {
    "list": ("status", "prefix", "order", "after", "limit"),
    "show": ("originals",),
    "mail": ("parked", "limit"),
    "timers": ("limit",),
    "cancel": ("turn",),
    "label": ("metadata",),
    "prune": (),
    "delete": (),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = USAGE
    for name, meaning in {
        "ACTION": "one of the above; prune erases replaced messages, and delete the whole thread",
        "STORE": "a SQLite file, or a postgresql:// DSN",
        "THREAD": "a thread's id",
    }.items():
        # With nargs="?" instead, argparse would allow no option between two of these.
        parser.add_argument("words", action="append", metavar=name, help=meaning).required = False
    parser.add_argument("--store", help="another way to give STORE")
    parser.add_argument("--json", action="store_true", help="print one JSON object per line")
    parser.add_argument("--limit", type=int, metavar="N", help="stop a listing after N lines")
    listing = parser.add_argument_group("list")
    listing.add_argument("--status", choices=_STATUSES, help="only threads in this state")
    listing.add_argument("--prefix", metavar="TEXT", help="only ids that start so")
    listing.add_argument("--order", choices=["id", "recent"], help="by id, or the latest first")
    listing.add_argument("--after", metavar="ID", help="start after this id")
    flag: dict[str, Any] = {"action": "store_true", "default": None}
    parser.add_argument_group("show").add_argument(
        "--originals", help="include messages that were trimmed or summarized", **flag
    )
    parser.add_argument_group("mail").add_argument(
        "--parked", help="only messages that were set aside after crashes", **flag
    )
    parser.add_argument_group("cancel").add_argument(
        "--turn", metavar="ID", help="only this message or timer, not the turn and all that waits"
    )
    parser.add_argument_group("label").add_argument(
        "--metadata", type=json_of(dict), metavar="JSON", help="keys to set; null removes one"
    )


def main(args: argparse.Namespace) -> int:
    words = args.words or []
    action = words.pop(0) if words and words[0] in _OPTIONS_OF else "list"
    if args.store is not None:
        words.insert(0, args.store)
    if len(words) not in {"list": (1,), "mail": (1, 2), "timers": (1, 2)}.get(action, (2,)):
        raise UsageError(  # the words are not quoted, since a DSN may hold a password
            "Write `enfold threads list|mail|timers STORE`, or `enfold threads ACTION STORE "
            "THREAD`. `enfold threads --help` has the actions."
        )
    for option in sorted({*chain(*_OPTIONS_OF.values())} - {*_OPTIONS_OF[action]}):
        if getattr(args, option) is not None:
            raise UsageError(f"--{option} does not go with `{action}`.")
    if action == "label" and args.metadata is None:
        raise UsageError("""Say what to set, as in --metadata '{"title": "Trip"}'.""")
    if args.limit is not None and args.limit < 1:
        raise UsageError("--limit must be at least 1.")
    anyio.run(_run, action, args, *words)
    return 0


async def _run(
    action: str, args: argparse.Namespace, location: str, thread_id: str | None = None
) -> None:
    async with open_store(location, create=False) as store:
        threads = Threads(store)
        if thread_id is not None and not await _exists(threads, thread_id):
            raise _no_such_thread(thread_id)
        if action == "list":
            await _list(threads, args)
        elif action in ("mail", "timers"):
            listing = threads.mail if action == "mail" else threads.timers
            mail = await listing(thread_id, limit=args.limit or 2**31)
            _print_mail([one for one in mail if one.status == "parked" or not args.parked], args)
        else:
            assert thread_id is not None
            await _ACTIONS[action](threads, thread_id, args)


async def _is_listed(threads: Threads, thread_id: str) -> bool:
    return any(one.id == thread_id for one in await threads.list(prefix=thread_id, limit=1))


async def _exists(threads: Threads, thread_id: str) -> bool:
    try:
        return await _is_listed(threads, thread_id) or bool(await _mail_of(threads, thread_id))
    except ValueError:  # No thread can have that id.
        return False


async def _mail_of(threads: Threads, thread_id: str) -> list[Mail]:
    return [*await threads.mail(thread_id), *await threads.timers(thread_id)]


async def _list(threads: Threads, args: argparse.Namespace) -> None:
    after, shown, most = args.after or "", 0, args.limit or sys.maxsize
    stored: Any = "done" if args.status == "incomplete" else args.status
    filters = {"status": stored, "prefix": args.prefix or "", "order": args.order or "id"}
    if after and args.order == "recent":
        if not await _is_listed(threads, after):
            raise _no_such_thread(after)
        after = (await threads.list(prefix=after, limit=1))[0].cursor
    while page := await threads.list(after=after, limit=min(most - shown, 1000), **filters):
        for found in page:
            info = await _with_ending(threads, found)
            if args.status in (None, info.status):
                if not shown and not args.json:
                    print(f"{'STATUS':<10}  {'UPDATED':<20}  {'ENTRIES':>7}  ID")
                print(_json(info) if args.json else _row(info))
                shown += 1
        after = page[-1].cursor if args.order == "recent" else page[-1].id
    if not shown:
        tell("No threads.")


async def _with_ending(threads: Threads, info: ThreadInfo) -> ThreadInfo:
    """Only its messages tell whether a thread's answer is whole."""
    with suppress(StoreFormatError):  # A damaged thread must be listed, so that it can be deleted.
        if info.status == "done" and (thread := await threads.get(info.id)) and thread.stop_reason:
            return msgspec.structs.replace(info, status="incomplete")
    return info


def _print_mail(mail: list[Mail], args: argparse.Namespace) -> None:
    if not mail:
        tell("Nothing waits.")
    elif not args.json:
        print(f"{'STATUS':<7}  {'DUE':<20}  {'ID':<33}  THREAD")
    for one in mail:
        due = "now" if one.due is None else _when(one.due)
        row = f"{one.status:<7}  {due:<20}  {one.id:<33}  {one_line(one.thread_id)}  {_gist(one)}"
        print(_json(one) if args.json else row)


def _gist(mail: Mail) -> str:
    if not mail.messages:
        return "(a resume)" if mail.due is None else "(a question expires)"
    return one_line(json.dumps(mail.messages[-1].text[:60], ensure_ascii=False))


async def _show(threads: Threads, thread_id: str, args: argparse.Namespace) -> None:
    thread = await threads.get(thread_id)
    if thread is None:
        raise CommandError("The thread has only mail so far: see `enfold threads mail|timers`.")
    if args.originals:
        thread = msgspec.structs.replace(thread, messages=await threads.originals(thread_id))
    mail = await _mail_of(threads, thread_id)
    print(_json(thread) if args.json else "\n".join(_describe(thread, mail)))


async def _cancel(threads: Threads, thread_id: str, args: argparse.Namespace) -> None:
    if not await threads.cancel(thread_id, turn=args.turn):
        raise CommandError(
            "There is nothing to cancel. For a timer or a parked message, give its id as --turn."
        )
    tell("Cancelled. A running turn stops as soon as its process hears of it.")


async def _label(threads: Threads, thread_id: str, args: argparse.Namespace) -> None:
    print(json.dumps(await threads.update(thread_id, metadata=args.metadata)))


async def _prune(threads: Threads, thread_id: str, args: argparse.Namespace) -> None:
    await threads.prune(thread_id)
    tell(f"Pruned {one_line(thread_id)}.")


async def _delete(threads: Threads, thread_id: str, args: argparse.Namespace) -> None:
    await threads.delete(thread_id)
    tell(f"Deleted {one_line(thread_id)}.")


_ACTIONS = {"show": _show, "cancel": _cancel, "label": _label, "prune": _prune, "delete": _delete}


def _no_such_thread(thread_id: str) -> CommandError:
    return CommandError(f"The store has no thread {thread_id!r}. `enfold threads list` names them.")


def _json(value: ThreadInfo | Thread | Mail) -> str:
    # Unlike msgspec, json escapes all that a terminal or an ASCII locale could trip on.
    return json.dumps(msgspec.to_builtins(value))


def _when(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _row(info: ThreadInfo) -> str:
    status = "running" if info.leased else info.status
    name = f"{info.id}  {as_text(title)}" if (title := info.metadata.get("title")) else info.id
    return f"{status:<10}  {_when(info.updated_at)}  {info.entries:>7}  {one_line(name)}"


def _describe(thread: Thread, mail: list[Mail]) -> Iterator[str]:
    yield f"thread   {one_line(thread.id)}"
    if thread.agent is not None:
        yield f"agent    {one_line(thread.agent)}"
    reason = thread.stop_reason
    yield f"status   {f'incomplete ({reason})' if reason else thread.status}"
    yield f"turns    {thread.turns}"
    yield f"updated  {_when(thread.updated_at)}"
    for key, value in thread.metadata.items():
        yield f"metadata {one_line(f'{key} = {as_text(value)}')}"
    for key, value in thread.state.items():
        yield f"state    {one_line(f'{key} = {as_text(value)}')}"
    for interrupt in thread.interrupts:
        yield f"waiting  {one_line(f'{interrupt.id}: {as_text(interrupt.payload)}')}"
    for answer in thread.answers:
        by = f"by {answer.by or 'somebody'}: {as_text(answer.value)}"
        how = f"{_when(answer.created_at)} {'expired' if answer.expired else by}"
        yield f"settled  {one_line(f'{answer.question.id} {how}')}"
    for one in mail:
        when = one.status if one.due is None else _when(one.due)
        yield f"{'mail' if one.due is None else 'timer':<8} {one.id} {when} {_gist(one)}"
    for message in thread.messages:
        yield ""
        yield from describe_message(message)
