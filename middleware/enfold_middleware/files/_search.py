"""`glob_search` and `grep_search`."""

from __future__ import annotations

import codecs
import io
import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Generator
from contextlib import closing, suppress
from functools import partial
from typing import Literal

import anyio

from enfold import Middleware, Run, Tool, ToolMessage

from .._options import check_count, check_numbers
from ._deadline import Deadline, OutOfTime
from ._globs import Glob
from ._matcher import Matcher
from ._moved import moved_under
from ._paths import Refused, capped, printable
from ._root import Found, Root
from ._text import as_shown

_BATCH_BYTES = 4 * 2**20
_LONGEST_LINE = 500
_MOST_NAMES = 5
_NARROW = "Narrow the path or the pattern."

_Mode = Literal["files_with_matches", "content", "count"]


class FileSearch(Middleware):
    """Give the model `glob_search` and `grep_search`, over the files under `root_path`.

    A search does not follow links, nor enter folders named in `exclude` unless it starts in one.
    At `timeout` or `max_output_chars` it returns what it has, marked as partial.
    """

    def __init__(
        self,
        root_path: str | os.PathLike[str],
        *,
        use_ripgrep: bool = True,
        max_file_size_mb: float = 10,
        max_output_chars: int = 20_000,
        timeout: float = 30,
        exclude: Collection[str] = (".git", ".venv", "node_modules", "__pycache__"),
    ) -> None:
        check_numbers(max_file_size_mb=max_file_size_mb, timeout=timeout, none=False)
        check_count("max_output_chars", max_output_chars, 1)
        self._root = Root(root_path, max_file_size_mb)
        self.use_ripgrep = use_ripgrep
        self.max_output_chars = max_output_chars
        self.timeout = timeout
        self.exclude = frozenset([exclude] if isinstance(exclude, str) else exclude)
        self.tools = [
            Tool(self._glob, name="glob_search", idempotent=True),
            Tool(self._grep, name="grep_search", idempotent=True),
        ]

    async def _glob(self, run: Run, pattern: str, path: str = "/") -> ToolMessage:
        """Find files by name. The most recently changed come first.

        Args:
            pattern: Such as "*.md" for one folder, or "**/*.{js,ts}" for all below it.
            path: The folder to look in.
        """
        deadline, notes = Deadline(run, self.timeout), []
        dated: list[tuple[int, str]] = []

        def collect() -> None:
            try:
                for found in self._files(path, Glob(self._root.stripped(pattern)), deadline):
                    dated.append((-found.info.st_mtime_ns, _shown(found)))
            finally:
                dated.sort()

        try:
            await deadline.in_thread(collect)
        except Refused as error:
            return ToolMessage(str(error), is_error=True)
        except OutOfTime:
            notes.append(self._out_of_time())
        return self._result([name for _, name in dated[: self.max_output_chars]], notes)

    async def _grep(
        self,
        run: Run,
        pattern: str,
        path: str = "/",
        include: str | None = None,
        output_mode: _Mode = "files_with_matches",
    ) -> ToolMessage:
        """Search the lines of text files with a regular expression.

        Args:
            pattern: A Python regular expression. Start it with (?i) to ignore case.
            path: The folder or file to search.
            include: Search only files that match this glob, such as "*.{py,pyi}".
            output_mode: Show the files' names, the lines with their numbers, or counts.
        """
        deadline, notes = Deadline(run, self.timeout), []
        scan = _Scan(self._root, deadline, output_mode, self.max_output_chars)
        try:
            matcher = Matcher(pattern, use_ripgrep=self.use_ripgrep)
            glob = Glob(include or "**", any_depth=True)
            with closing(self._texts(run, path, glob, scan, deadline)) as files:
                while scan.goes_on:
                    await deadline.in_thread(partial(scan.load, files))
                    with anyio.fail_after(deadline.left):
                        matches = await matcher.matching(scan.text)
                    await deadline.in_thread(partial(scan.record, matches))
        except Refused as error:
            return ToolMessage(str(error), is_error=True)
        except (OutOfTime, TimeoutError):
            notes.append(self._out_of_time())
        if scan.skipped:
            notes.append(f"[Not searched: {scan.skipped} file(s) too large or unreadable.]")
        if names := scan.misread(pattern):
            shown = ", ".join(names[:_MOST_NAMES]) + ", and more" * (len(names) > _MOST_NAMES)
            notes.append(f"[Not UTF-8, so matches may be missed or shown wrongly: {shown}.]")
        return self._result(scan.lines, notes)

    def _texts(
        self, run: Run, path: str, glob: Glob, scan: _Scan, deadline: Deadline
    ) -> Generator[tuple[str, bytes]]:
        """Each file's path and lines. A search of the thread's moved results reads no disk."""
        if moved := moved_under(run, self._root.name(path)):
            for name, text in moved.items():
                if glob.matches(tuple(name.split("/")[1:])):
                    yield name, _lines(text.encode())
            return
        with closing(self._files(path, glob, deadline)) as files:
            for found in files:
                yield _shown(found), scan.read(found)

    def _files(self, path: str, glob: Glob, deadline: Deadline) -> Generator[Found]:
        start = self._root.names(path)

        def enter(names: tuple[str, ...]) -> bool:
            return names[-1] not in self.exclude and glob.may_match_under(names[len(start) :])

        with closing(self._root.walk(start, enter, deadline.tick)) as walk:
            for found in walk:
                if glob.matches(found.names[len(start) :] or found.names[-1:]):
                    yield found

    def _out_of_time(self) -> str:
        return f"[Partial: the search was stopped after {self.timeout:g} s. {_NARROW}]"

    def _result(self, lines: list[str], notes: list[str]) -> ToolMessage:
        text = capped(lines, self.max_output_chars, _NARROW) or "No matches."
        return ToolMessage("\n".join([text, *notes]))


class _Scan:
    """Files go to the matcher in batches, joined end to end; line numbers tell them apart."""

    def __init__(self, root: Root, deadline: Deadline, mode: _Mode, max_chars: int) -> None:
        self._root, self._deadline, self._mode, self._room = root, deadline, mode, max_chars
        self._paths: list[str] = []
        self._ends = [0]  # the number of the batch's last line before, and then in, each file
        self._more = True
        self.text = b""
        self.lines: list[str] = []
        self.skipped = 0
        self._not_utf8: dict[str, bool] = {}  # and whether that matters even to an ASCII pattern

    @property
    def goes_on(self) -> bool:
        return self._more and self._room >= 0

    def load(self, files: Generator[tuple[str, bytes]]) -> None:
        self._paths, self._ends, batch = [], [0], bytearray()
        # Half of the time at most, so that a slow disk still gives partial results.
        reserve = self._deadline.left / 2
        for path, text in files:
            if text:
                batch += text
                self._paths.append(path)
                self._ends.append(self._ends[-1] + text.count(b"\n"))
            if batch and (len(batch) >= _BATCH_BYTES or self._deadline.left < reserve):
                break
        else:
            self._more = False
        self.text = bytes(batch)

    def read(self, found: Found) -> bytes:
        with suppress(OSError, Refused):
            data = self._root.read_at(found.folder, found.names[-1])
            if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                self._not_utf8[_shown(found)] = True
            elif b"\0" not in data and not _is_utf8(data):
                self._not_utf8[_shown(found)] = False
            return _lines(data)
        self.skipped += 1
        return b""

    def misread(self, pattern: str) -> list[str]:
        return [
            path for path, matters in self._not_utf8.items() if matters or not pattern.isascii()
        ]

    def record(self, matches: bytes) -> None:
        counts: Counter[str] = Counter()
        for match in io.BytesIO(matches):
            self._deadline.tick()
            number, _, line = match.partition(b":")
            index = bisect_left(self._ends, int(number)) - 1
            path = self._paths[index]
            counts[path] += 1
            if self._mode == "content":
                text = line[:-1].decode()
                if path in self._not_utf8 and not text.isascii():
                    self._not_utf8[path] = True
                text = text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]} [cut]"
                self._add(f"{path}:{int(number) - self._ends[index]}:{text}")
                if self._room < 0:
                    return
        if self._mode != "content":
            for path, count in counts.items():
                self._add(f"{path}:{count}" if self._mode == "count" else path)

    def _add(self, line: str) -> None:
        self.lines.append(line)
        self._room -= len(line) + 1


def _lines(data: bytes) -> bytes:
    """Valid UTF-8 in which each line ends with a line feed; or nothing, for a binary file."""
    if not data or b"\0" in data:
        return b""
    text = as_shown(data.decode(errors="replace"))
    return text.removesuffix("\n").encode() + b"\n"


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _shown(found: Found) -> str:
    return printable("/".join(found.names))
