"""Where threads are kept."""

from ._base import Lease, Status, Store, ThreadInfo
from ._memory import MemoryStore

__all__ = ["Lease", "MemoryStore", "Status", "Store", "ThreadInfo"]
