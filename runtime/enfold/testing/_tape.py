"""A cassette's file: its calls, how a request finds its answer, and what a mismatch shows.

The file is a JSON list of calls, in the order in which they began. A request that only adds
messages to an earlier one says which call it `continues`, and has just the new messages.
"""

from __future__ import annotations

import difflib
import json
import threading
from collections import deque
from pathlib import Path
from typing import Any

from .._values.ids import random_hex

Json = dict[str, Any]
Key = tuple[str, ...]

TO_RECORD = "To record it, run the test with ENFOLD_RECORD=1."

_FORMAT = 1
_MOST_DIFF_LINES = 80


class CassetteError(AssertionError):
    """A cassette is missing or damaged, or has no answer to a request."""


class Tape:
    """The requests and answers of one cassette. Runs on several threads may share it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._calls: list[tuple[Json, Json]] = []
        self._unplayed: dict[Key, deque[Json]] = {}
        self._lock = threading.Lock()
        self._has_written = False
        self._replaced: bytes | None = None  # what the file held before that

    @classmethod
    def read(cls, path: Path) -> Tape:
        tape = cls(path)
        try:
            data = json.loads(path.read_bytes())
            if data["enfold_cassette"] != _FORMAT:
                raise ValueError("it is of another version of enfold")
            for answer in data["calls"]:
                request = answer.pop("request")
                if "continues" in request:
                    earlier = tape._calls[request["continues"] - 1][0]
                    request = earlier | {"messages": earlier["messages"] + request["messages"]}
                tape._calls.append((request, answer))
                tape._unplayed.setdefault(_key(request), deque()).append(answer)
        except FileNotFoundError:
            raise CassetteError(f"{path} is missing. {TO_RECORD} Then commit the file.") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise CassetteError(f"{path} is no cassette ({error!r}). {TO_RECORD}") from None
        return tape

    def add(self, request: Json) -> Json:
        """Give a call its place as it begins, so that equal requests keep their order."""
        answer: Json = {}
        with self._lock:
            self._calls.append((request, answer))
        return answer

    def fill(self, answer: Json, fields: Json) -> None:
        with self._lock:
            answer.update(fields)

    def write(self) -> None:
        with self._lock:
            calls: list[Json] = []
            numbers: dict[Key, int] = {}
            for number, (request, answer) in enumerate(self._calls, 1):
                key = _key(request)
                known = (size for size in range(len(key), 0, -1) if key[:size] in numbers)
                if size := next(known, 0):
                    new = request["messages"][size - 1 :]
                    request = {"continues": numbers[key[:size]], "messages": new}
                numbers.setdefault(key, number)
                calls.append({"request": request, **answer})
            text = _pretty({"enfold_cassette": _FORMAT, "calls": calls}) + "\n"
            if not self._has_written:
                self._replaced = self._path.read_bytes() if self._path.exists() else None
            # Half a surrogate pair has no UTF-8 form. This writes the escape that JSON reads.
            _replace(self._path, text.encode(errors="backslashreplace"))
            self._has_written = True

    def undo(self) -> None:
        """Leave the file as it was before the first `write`."""
        with self._lock:
            if self._has_written and self._replaced is not None:
                _replace(self._path, self._replaced)
            elif self._has_written:
                self._path.unlink(missing_ok=True)
            self._has_written = False

    def take(self, request: Json) -> Json:
        """The next answer to this request, wherever it is: parallel calls come in any order."""
        with self._lock:
            if answers := self._unplayed.get(_key(request)):
                return answers.popleft()
            if answers is not None:
                problem = "has no answer left for this request, which is now made more often."
            elif not self._calls:
                problem = "has no calls."
            else:
                problem = f"has no such request. This is how it differs:\n{self._diff(request)}"
        raise CassetteError(f"{self._path} {problem}\n{TO_RECORD}")

    def _diff(self, request: Json) -> str:
        """The difference from the most similar request, preferably one that is still due."""
        lines = _pretty(request).splitlines()
        recorded = [one for one, _ in self._calls]
        due = [one for one in recorded if self._unplayed[_key(one)]] or recorded
        nearest = max(
            (_pretty(one).splitlines() for one in due),
            key=lambda other: difflib.SequenceMatcher(None, other, lines).quick_ratio(),
        )
        diff = [*difflib.unified_diff(nearest, lines, "recorded", "now", lineterm="")]
        return "\n".join(diff[:_MOST_DIFF_LINES] + ["..."] * (len(diff) > _MOST_DIFF_LINES))


def _replace(path: Path, data: bytes) -> None:
    """Write in one step, so that a failure leaves the old file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{random_hex(4)}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _key(request: Json) -> Key:
    """All but the messages, and then each message."""
    parts = [request | {"messages": None}, *request["messages"]]
    return tuple(json.dumps(part, sort_keys=True) for part in parts)


def _pretty(data: Json) -> str:
    return json.dumps(data, indent=2, ensure_ascii=False)
