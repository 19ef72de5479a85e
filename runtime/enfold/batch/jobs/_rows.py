"""The rows of a job: what each asks, and the key by which its result is found again."""

from __future__ import annotations

import hashlib
import os
import pickle
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import IO, Any, Generic, TypeVar, get_args

import msgspec
from msgspec import Struct

from ..._values.input import encodable
from ..._values.schema import encode_other
from ...messages import File, Image, Message
from .._items import BatchError, BatchInput
from ..tables import MISSING, Page, Source, TableError, Wanted, as_text, field_name, is_empty
from ._attachments import Attachment
from ._template import Template, column_of

T = TypeVar("T")

_INPUTS = (str, list, tuple, dict, BatchInput, File, Image, *get_args(Message))
_encode = msgspec.json.Encoder(order="sorted", enc_hook=encode_other).encode


class RowPage(Struct):
    """The rows from position `start`. One that cannot run has a problem, and no key.

    `ids` has None where a row has no id of its own. An input with options is a `BatchInput`.
    """

    start: int
    ids: list[str | int | None]
    inputs: list[Any]
    keys: list[str | None]
    problems: dict[int, str]

    def id_of(self, index: int) -> str | int:
        return self.start + index if (id := self.ids[index]) is None else id


class Spool(Generic[T]):
    """Pages to read again and again: in a list, or in a file that no other process can name."""

    def __init__(self, in_memory: bool) -> None:
        self._list: list[T] = []
        self._file: IO[bytes] | None = None if in_memory else tempfile.TemporaryFile()  # noqa: SIM115

    def append(self, page: T) -> None:
        if self._file is None:
            self._list.append(page)
        else:
            pickle.dump(page, self._file, pickle.HIGHEST_PROTOCOL)

    def __iter__(self) -> Iterator[T]:
        yield from self._list
        if self._file is not None:
            at, end = 0, self._file.seek(0, os.SEEK_END)
            while at < end:
                self._file.seek(at)
                page = pickle.load(self._file)
                at = self._file.tell()
                yield page

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class Rows:
    """A copy of the input, so that all of it is checked before any of it is paid for.

    `table` has the input's own columns, if they are kept. `file_root` is the folder of the files
    that rows attach, and `trust_paths` lets them be anywhere.
    """

    def __init__(
        self,
        template: Template | None,
        id_column: str | None = None,
        *,
        in_memory: bool = False,
        file_root: str | os.PathLike[str] | None = None,
        trust_paths: bool = False,
    ) -> None:
        self.template = template
        self.count = self.bad = 0
        self.columns: dict[str, None] = {}
        self.sources: set[str] = set()
        self.pages = Spool[RowPage](in_memory)
        self.table = Spool[Page](in_memory)
        self._id_column = id_column and field_name(id_column)
        self._fields = template.fields if template else ["input"]
        self._file_root = None if file_root is None else Path(file_root).expanduser()
        self._trust_paths = trust_paths

    def close(self) -> None:
        self.pages.close()
        self.table.close()

    def read(self, source: Source, *, keep_columns: bool) -> None:
        required = [*self._fields, *filter(None, [self._id_column])]
        wanted = Wanted(required, [] if self.template else ["thread_id", "context"])
        first_problem = None
        try:
            with closing(_UniqueIds()) as ids:
                for page in source.pages(wanted):
                    rows = self._rows_of(page)
                    if self._id_column:
                        ids.add(page, rows)
                    self.pages.append(rows)
                    if keep_columns:
                        self.table.append(page)
                    self.columns |= dict.fromkeys(page.columns)
                    self.sources.add(page.source)
                    self.count, self.bad = self.count + len(page), self.bad + len(rows.problems)
                    if rows.problems and first_problem is None:
                        first_problem = rows.problems[min(rows.problems)]
        except (OSError, sqlite3.OperationalError) as error:
            raise BatchError(
                f"Cannot keep a temporary copy of the input: {error}. Set TMPDIR to a folder "
                "with room for it."
            ) from None
        if self.count and self.bad == self.count:
            if wanted.absent_from(self.columns):
                raise TableError(f"In {source.name}, {wanted.lacking([*self.columns])}")
            raise TableError(f"No row can run. The first is {first_problem}")

    def _rows_of(self, page: Page) -> RowPage:
        count, problems = len(page), dict(page.problems)
        absent = [MISSING] * count
        columns = {name: column_of(page, name) or absent for name in self._fields}
        _note_gaps(columns, problems)
        inputs: list[Any]
        if self.template is None:
            inputs = _plain_inputs(page, columns["input"])
            keys = [_key_of(one, page, n) for n, one in enumerate(inputs)]
        elif self.template.has_files:
            inputs = [self.template.parts(columns, n) for n in range(count)]
            keys = [self._locate(one, page, n, problems) for n, one in enumerate(inputs)]
        else:
            inputs = self.template.texts(columns, count)
            keys = [*map(_key_of_text, inputs)]
        ids: list[str | int | None] = [None] * count
        if (given := column_of(page, self._id_column or "id")) is not None:
            ids = [one if type(one) is int else _name(one) for one in given]
        for n in range(count if self._id_column else 0):
            if ids[n] is None:
                problems.setdefault(n, f"{self._id_column} is empty.")
                ids[n] = ""  # Its position could be another row's id.
        for n, problem in problems.items():
            inputs[n], keys[n], problems[n] = "", None, encodable(f"{page.where(n)}: {problem}")
        return RowPage(self.count, ids, inputs, keys, problems)

    def _locate(
        self, parts: list[Any], page: Page, row: int, problems: dict[int, str]
    ) -> str | None:
        """The key of a row with files, which stands for what is in them."""
        folder = self._file_root or page.folder or Path()
        roots = None if self._trust_paths else [folder.resolve(), Path.cwd()]
        try:
            content = [
                [part.locate(folder, roots)] if isinstance(part, Attachment) else encodable(part)
                for part in parts
            ]
        except (ValueError, OSError, RuntimeError) as error:
            problems.setdefault(row, str(error))
            return None
        return _digest(b"files " + _encode(content))


def _note_gaps(columns: dict[str, Sequence[Any]], problems: dict[int, str]) -> None:
    """A row cannot run if it lacks one of the prompt's fields, or if all of them are empty."""
    empty: set[int] | None = None
    for name, column in columns.items():
        gaps = {n for n, value in enumerate(column) if is_empty(value)}
        for n in gaps:
            if column[n] is MISSING:
                problems.setdefault(n, f"there is no field {name!r}.")
        empty = gaps if empty is None else empty & gaps
    verb = "are" if len(columns) > 1 else "is"
    for n in empty or ():
        problems.setdefault(n, f"{' and '.join(columns)} {verb} empty.")


def _plain_inputs(page: Page, given: Sequence[Any]) -> list[Any]:
    """Without a prompt, the fields `thread_id` and `context` have their meaning too."""
    inputs: list[Any] = [one if isinstance(one, _INPUTS) else as_text(one) for one in given]
    threads, contexts = column_of(page, "thread_id"), column_of(page, "context")
    if threads is None and contexts is None:
        return inputs
    nothing = [None] * len(page)
    for n, (thread, context) in enumerate(
        zip(threads or nothing, contexts or nothing, strict=True)
    ):
        thread, context = _name(thread), context if _is_given(context) else None
        if thread is not None or context is not None:
            inputs[n] = BatchInput(inputs[n], None if thread is None else str(thread), context)
    return inputs


def _is_given(context: Any) -> bool:
    """An empty cell is no context, but an empty list or object is one."""
    return isinstance(context, list | dict) or not is_empty(context)


def _name(value: Any) -> str | int | None:
    if isinstance(value, float) and value.is_integer():  # as a data frame with gaps writes it
        return int(value)
    if is_empty(value):
        return None
    return value if type(value) is int else encodable(as_text(value))


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=12).hexdigest()


def _key_of_text(text: str) -> str | None:
    return _digest(b"text " + text.encode(errors="replace"))


def _key_of(given: Any, page: Page, row: int) -> str | None:
    if isinstance(given, str):
        return _key_of_text(given)
    if isinstance(given, BatchInput):
        given = [given.input, given.thread_id, given.context, given.state, given.key]
    try:
        return _digest(b"json " + _encode(given))
    except (TypeError, ValueError, RecursionError) as error:
        raise TableError(
            f"{page.where(row)}: a result is found again by its row's content, and this row has no "
            f"JSON form ({error}). Pass a context that all rows share as `context`."
        ) from None


class _UniqueIds:
    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, place TEXT) WITHOUT ROWID")

    def add(self, page: Page, rows: RowPage) -> None:
        for n, id in enumerate(rows.ids):
            new = str(id), encodable(page.where(n))
            if (
                id != ""
                and not self._db.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", new).rowcount
            ):
                (first,) = self._db.execute(
                    "SELECT place FROM ids WHERE id = ?", new[:1]
                ).fetchone()
                raise TableError(
                    f"{new[1]}: duplicate id {new[0][:80]!r}, which {first} has too. Give each "
                    "row its own, or choose another id column."
                )

    def close(self) -> None:
        self._db.close()
