"""Where threads are kept."""

from ._base import Lease, Status, Store, ThreadInfo

__all__ = ["Lease", "Status", "Store", "ThreadInfo"]
