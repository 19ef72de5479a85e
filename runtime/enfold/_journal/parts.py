"""Storing each large image or file once in a thread.

The first entry that has a part keeps its text, and later ones name that entry. This works on an
entry's JSON and gives back the same bytes, so it reaches parts wherever they are: in messages,
state, call records and the journals of subagents. Parts live inside ordinary entries, so a
store erases, counts and encrypts them as it does the rest.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec
from msgspec import Raw, Struct

from .._values.ids import sha256_hex
from ..stores import Store
from .format import FORMAT, damaged, encode

LARGE = 4096
"""The bytes of JSON from which a part is stored once."""

# A quote inside a JSON string is escaped, so no message's text can match.
_PART = re.compile(rb'\{"type":"(?:file","data|image","url)":"')


class _Gap(Struct, array_like=True):
    """Where in an entry a part's text was cut out, and the number of the entry that has it."""

    offset: int
    digest: str
    number: int


class _Packed(Struct):
    """An entry without its parts. `format` is here so that an older release refuses it."""

    gaps: list[_Gap]
    format: int
    texts: dict[str, Raw]
    entry: Raw


_decode = msgspec.json.Decoder(_Packed).decode


def pack(data: bytes, number: int, stored: Mapping[str, int]) -> tuple[bytes, dict[str, int]]:
    """Entry `number` as it is stored, and where its parts then are.

    `stored` has the number of the entry that keeps each earlier part, by the part's digest.
    """
    gaps: list[_Gap] = []
    texts: dict[str, Raw] = {}
    rest, position = bytearray(), 0
    for start, stop in _large_texts(data):
        digest = sha256_hex(data[start:stop])
        if digest not in stored:
            texts[digest] = Raw(data[start - 1 : stop + 1])
        rest += data[position:start]
        gaps.append(_Gap(len(rest), digest, stored.get(digest, number)))
        position = stop
    if not gaps:
        return data, {}
    packed = _Packed(gaps, FORMAT, texts, Raw(bytes(rest) + data[position:]))
    return encode(packed), {gap.digest: gap.number for gap in gaps}


def _large_texts(data: bytes) -> Iterator[tuple[int, int]]:
    stop = 0
    while found := _PART.search(data, stop):
        start = found.end()
        stop = data.index(b'"', start)
        if stop - start >= LARGE and data[stop - 1 : stop] != b"\\":
            yield start, stop


class Unpacker:
    """Puts the parts back into the entries of one read."""

    def __init__(self, entries: Sequence[bytes], thread_id: str) -> None:
        self._thread_id = thread_id
        self._texts: dict[str, Raw] = {}
        self._entries = self._open(entries)

    def _open(self, entries: Iterable[bytes]) -> list[bytes | _Packed]:
        opened: list[bytes | _Packed] = []
        for data in entries:
            if not data.startswith(b'{"gaps":'):
                opened.append(data)
                continue
            try:
                opened.append(packed := _decode(data))
            except msgspec.DecodeError as error:
                raise damaged(self._thread_id, error) from None
            self._texts |= packed.texts
        return opened

    def missing(self) -> list[int]:
        """The numbers of the other entries that keep parts of these."""
        gaps = (gap for one in self._entries if isinstance(one, _Packed) for gap in one.gaps)
        return sorted({gap.number for gap in gaps if gap.digest not in self._texts})

    async def fetch(self, store: Store) -> None:
        """Read the parts that are kept in earlier entries."""
        if numbers := self.missing():
            self._open(await store.read_entries(self._thread_id, numbers))
        if self.missing():
            # A subclass of a built-in store may decode its entries in `read` alone.
            found = await store.read(self._thread_id, everything=True)
            self._open(found[1] if found else ())

    def __iter__(self) -> Iterator[tuple[bytes, dict[str, int]]]:
        """Each entry's JSON, and where its parts are."""
        for one in self._entries:
            if isinstance(one, _Packed):
                yield self._filled(one), {gap.digest: gap.number for gap in one.gaps}
            else:
                yield one, {}

    def _filled(self, packed: _Packed) -> bytes:
        rest, position = memoryview(packed.entry), 0
        pieces: list[memoryview] = []
        for gap in packed.gaps:
            if gap.digest not in self._texts:
                raise damaged(self._thread_id, f"a file or image of entry {gap.number} is missing")
            pieces += rest[position : gap.offset], memoryview(self._texts[gap.digest])[1:-1]
            position = gap.offset
        return b"".join([*pieces, rest[position:]])
