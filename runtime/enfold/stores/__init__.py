"""Where threads are kept."""

import importlib
from typing import TYPE_CHECKING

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
    "ThreadInfo",
    "open_store",
]

if TYPE_CHECKING:
    from ._postgres import PostgresStore
    from ._sqlite import SQLiteStore
else:
    _LAZY = {"PostgresStore": "._postgres", "SQLiteStore": "._sqlite"}

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name], __name__), name)

    def __dir__():
        return sorted({*globals(), *_LAZY})
