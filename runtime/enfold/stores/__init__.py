"""Where threads are kept."""

from typing import TYPE_CHECKING

from .._support.lazy import import_lazily
from ._base import Lease, Status, Store, ThreadInfo
from ._memory import MemoryStore
from ._open import open_store

__all__ = [
    "Lease",
    "MemoryStore",
    "PostgresStore",
    "SQLiteStore",
    "Status",
    "Store",
    "Tally",
    "ThreadInfo",
    "open_store",
]

if TYPE_CHECKING:
    from ._postgres import PostgresStore
    from ._sqlite import SQLiteStore
    from ._tally import Tally
else:
    import_lazily(globals(), PostgresStore="._postgres", SQLiteStore="._sqlite", Tally="._tally")
