"""Server-sent events, read from bytes that may be cut anywhere."""

from __future__ import annotations

from collections.abc import Iterator

from .failures import error_from_body


class SSEParser:
    """Gives the data of each event, and raises the `ModelError` of one named "error"."""

    __slots__ = ("_after_cr", "_data", "_is_error", "_tail")

    def __init__(self) -> None:
        self._tail: list[bytes] = []
        self._data: list[bytes] = []
        self._is_error = self._after_cr = False

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
            self._after_cr = False
        if b"\r" in chunk:
            self._after_cr = chunk.endswith(b"\r")
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = chunk.split(b"\n")
        tail = lines.pop()
        if lines and self._tail:
            lines[0] = b"".join([*self._tail, lines[0]])
            self._tail = []
        if tail:
            self._tail.append(tail)
        for line in lines:
            if not line:
                data, self._data = b"\n".join(self._data), []
                if self._is_error:
                    raise error_from_body(data)
                if data:
                    yield data
                continue
            if line[:6] == b"data: ":  # nearly every line
                self._data.append(line[6:])
                continue
            field, _, value = line.partition(b":")
            if field == b"data" or field == b"\xef\xbb\xbfdata":  # the first may follow a BOM
                self._data.append(value.removeprefix(b" "))
            elif field == b"event":
                self._is_error = value.strip() == b"error"
            elif field == b"error":  # llama.cpp's own field
                self._data, self._is_error = [value], True

    def close(self) -> Iterator[bytes]:
        """The last event, if the server left out the blank line after it."""
        self._after_cr = False
        return self.feed(b"\n\n")
