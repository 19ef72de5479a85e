"""One owner's notes, as one record of a store."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from typing import Any

import msgspec
from anyio.lowlevel import checkpoint

from enfold.stores import Store


class Note(msgspec.Struct, frozen=True, omit_defaults=True):
    """Something that a model has saved.

    If a guard hides values in it, `text` lacks them, and `sealed` is what the guard can open.
    """

    id: str
    text: str
    created_at: datetime
    sealed: Any = None


class Notes:
    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name

    async def read(self) -> list[Note]:
        async with self._store:
            return _decoded(await self._store.read_record(self._name))

    async def change(
        self, edit: Callable[[list[Note]], list[Note]], *, erase: bool = False
    ) -> list[Note]:
        """Apply `edit`, anew if another run was quicker. Return the notes that it was given."""
        async with self._store as store:
            while True:
                old = await store.read_record(self._name)
                after = edit(before := _decoded(old))
                new = msgspec.json.encode(after) if after else None
                # An erasure is repeated even if nothing is left, in case the last one left copies.
                if new == old and not erase:
                    return before
                if await store.swap_record(self._name, old, new, erase=erase):
                    return before
                await checkpoint()


def _decoded(record: bytes | None) -> list[Note]:
    return [] if record is None else msgspec.json.decode(record, type=list[Note])
