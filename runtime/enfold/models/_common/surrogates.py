"""Mending JSON that has half of a UTF-16 surrogate pair in it, which msgspec refuses.

A server that cuts its text by UTF-16 units, as JavaScript and Java do, can end one event with the
first half of an emoji and begin the next with the second.
"""

from __future__ import annotations

import re

_HIGH, _LOW = rb"\\u[dD][89abAB]\w\w", rb"\\u[dD][c-fC-F]\w\w"
# Whole pairs and other escapes are matched too, so that the scan never starts inside one.
_ESCAPE = re.compile(rb"%s%s|(%s)|(%s)|\\." % (_HIGH, _LOW, _HIGH, _LOW))
_INDEX = re.compile(rb'index": ?(\d+)', re.IGNORECASE)
_REPLACEMENT = rb"\ufffd"


def without_halves(data: bytes) -> bytes:
    """A whole reply, with U+FFFD for each half that stands alone."""
    return _ESCAPE.sub(lambda found: _REPLACEMENT if found.lastindex else found[0], data)


class SurrogateJoiner:
    """Moves a first half from the end of one event's text to the start of the next one's."""

    def __init__(self) -> None:
        self._held: dict[tuple[bytes, ...], bytes] = {}

    def mend(self, event: bytes) -> bytes:
        place = tuple(_INDEX.findall(event))  # the arguments of parallel calls can be interleaved
        earlier = self._held.pop(place, None)

        def mended(found: re.Match[bytes]) -> bytes:
            high, low = found.groups()
            if high and event.startswith(b'"', found.end()):
                self._held[place] = high
                return b""
            if low and earlier and event.endswith(b'"', 0, found.start()):
                return earlier + low
            return _REPLACEMENT if high or low else found[0]

        return _ESCAPE.sub(mended, event)
