"""Reading a thread without holding it."""

from __future__ import annotations

from ..stores import Store, ThreadInfo
from .format import Saved, decode
from .journal import check_thread_id
from .parts import Unpacker


async def read_entries(
    store: Store, thread_id: str, *, everything: bool = False
) -> tuple[ThreadInfo, Unpacker] | None:
    check_thread_id(thread_id)
    async with store:
        if (found := await store.read(thread_id, everything=everything)) is None:
            return None
        entries = Unpacker(found[1], thread_id)
        await entries.fetch(store)
    if entries.missing() and not everything:  # It was pruned or deleted between the reads.
        return await read_entries(store, thread_id, everything=True)
    return found[0], entries


async def read_saved(store: Store, thread_id: str, *, turn: int | None = None) -> Saved | None:
    """The thread as it stands, or as `turn` left it. None if that is not kept."""
    for everything in False, True:
        if (found := await read_entries(store, thread_id, everything=everything)) is None:
            return None
        saved = Saved()
        for data, _ in found[1]:
            entry = decode(data, thread_id)
            if turn is not None and entry.at is not None and entry.at.turn > turn:
                break
            saved.apply(entry, len(data))
        if saved.size:
            return saved
    return None
