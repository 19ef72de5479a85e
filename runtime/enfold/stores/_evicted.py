"""What `MemoryStore` remembers of the threads that it has evicted."""

from __future__ import annotations

from array import array
from bisect import bisect_left, insort
from collections import defaultdict


class EvictedIds:
    """A set of thread ids that takes about 8 bytes for each, however long the ids are.

    It keeps 64-bit digests, so it never misses an id that was added. With a million in it, the
    chance that it mistakes a new id for one of them is 1 in 10**13.
    """

    __slots__ = ("_parts",)

    def __init__(self) -> None:
        # Sorted arrays, by the digest's last bits. In one long array, an insertion would be slow.
        self._parts: dict[int, array[int]] = defaultdict(lambda: array("Q"))

    def add(self, thread_id: str) -> None:
        digest = _digest(thread_id)
        insort(self._parts[digest % 1024], digest)

    def discard(self, thread_id: str) -> None:
        if found := self._find(thread_id):
            part, index = found
            del part[index]

    def __contains__(self, thread_id: str) -> bool:
        return self._find(thread_id) is not None

    def _find(self, thread_id: str) -> tuple[array[int], int] | None:
        if not self._parts:
            return None
        digest = _digest(thread_id)
        part = self._parts[digest % 1024]
        index = bisect_left(part, digest)
        return (part, index) if index < len(part) and part[index] == digest else None


def _digest(thread_id: str) -> int:
    from hashlib import blake2b  # It is slow to import, and most stores never evict.

    data = thread_id.encode("utf-8", "surrogatepass")
    return int.from_bytes(blake2b(data, digest_size=8).digest())
