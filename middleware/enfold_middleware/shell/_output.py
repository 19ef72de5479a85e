"""A command's output, in bounded memory: its start and its end."""

from __future__ import annotations


class Output:
    def __init__(self, max_bytes: int, max_lines: int) -> None:
        self._max_bytes = max_bytes
        self._max_lines = max_lines
        self._head = b""
        self._tail = b""
        self._size = 0

    def add(self, data: bytes) -> None:
        self._size += len(data)
        self._head += data[: self._max_bytes - len(self._head)]
        self._tail = (self._tail + data)[-self._max_bytes :]

    def text(self) -> str:
        if self._size <= self._max_bytes and len(self._head.splitlines()) <= self._max_lines:
            return _decoded(self._head)
        size, lines = self._max_bytes // 2, self._max_lines // 2
        head = b"".join(self._head[:size].splitlines(keepends=True)[:lines])
        tail = b"".join(self._tail[-size:].splitlines(keepends=True)[-lines:])
        gap = f"[{self._size - len(head) - len(tail):,} bytes of output left out]"
        return "\n".join([_decoded(head).removesuffix("\n"), gap, _decoded(tail)])


def _decoded(data: bytes) -> str:
    return data.decode(errors="replace").replace("\0", "\N{REPLACEMENT CHARACTER}")
