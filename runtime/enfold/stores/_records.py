"""Where records are kept: small named values that belong to no thread."""

from __future__ import annotations

import threading

from .._values.ids import sha256_hex
from ..errors import StoreError
from ._database import Database

_OVERHEAD = 200  # bytes that a record in memory takes beside its value


class RecordsInMemory:
    """When full, it refuses to grow. To evict a record would lose it with nobody told."""

    def __init__(self, max_bytes: int) -> None:
        self._lock = threading.Lock()
        self._values: dict[str, bytes] = {}
        self._room = max_bytes

    def read(self, name: str) -> bytes | None:
        return self._values.get(key_of(name))

    def swap(self, name: str, old: bytes | None, new: bytes | None) -> bool:
        key, growth = key_of(name), _size(new) - _size(old)
        with self._lock:
            if self._values.get(key) != old:
                return False
            if growth > self._room:
                raise StoreError(
                    "The MemoryStore has no room for more records, so this one was not written. "
                    "Raise its max_bytes, or use SQLiteStore."
                )
            self._room -= growth
            if new is None:
                self._values.pop(key, None)
            else:
                self._values[key] = new
            return True


def _size(value: bytes | None) -> int:
    return 0 if value is None else len(value) + _OVERHEAD


def key_of(name: str) -> str:
    """A name may be of any length, and may say who the record is about."""
    return f"record {sha256_hex(name.encode('utf-8', 'surrogatepass'))}"


def read(db: Database, key: str) -> bytes | None:
    """Records are kept with the contents of mail, where erasing leaves no copy."""
    if not db.has_mail:
        return None
    found = db.execute("SELECT data FROM enfold_contents WHERE mail = ?", (key,)).fetchone()
    return bytes(found[0]) if found else None


def swap(db: Database, key: str, old: bytes | None, new: bytes | None) -> bool:
    if read(db, key) != old:
        return False
    db.execute(f"{db.erase_contents} WHERE mail = ?", (key,))
    if new is not None:
        db.execute("INSERT INTO enfold_contents VALUES (?, 0, ?)", (key, new))
    return True
