"""A job: its rows, the results that they have so far, and the output made of both."""

from __future__ import annotations

import gzip
import io
import itertools
import sqlite3
import tempfile
from array import array
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, Any

from msgspec import structs

from ..._launch.runner import Runnable
from ...models._batch import INPUT_KEY
from .._items import BatchError, BatchInput, BatchItem, RowError, failed
from ..tables import TableError, check_writable, write_table
from . import _format1
from ._asked import as_recorded, check_unchanged
from ._attachments import Attachment
from ._columns import ResultColumns, joined
from ._log import NO_RESULT, Log, line_at, no_offsets
from ._output import Output, digest_of, has_content, new_manifest, replacing, reported
from ._results import Maker, Result, Totals
from ._resume import Earlier
from ._rows import RowPage, Rows
from ._turns import TurnNames

_FILES_AT_ONCE = 4  # rows whose files are read ahead

Pending = BatchInput | BatchItem[Any]
"""A row to run, or the item of one that cannot. Its tag is its position, id, key and own tag."""


class Job:
    """Its methods block. Read `rows`, then call `open`, run a `JobBatch`, `export`, and `close`.

    `output` is a file to resume from, a stream for JSON Lines, or None. `asked` is what may not
    change between runs, by the words that a message has for it. `settings` are those that a
    middleware adds to each request. `threads` gives a thread to each row that has none.
    """

    offsets: array[int]
    log: Log

    def __init__(
        self,
        agent: Runnable,
        rows: Rows,
        output: Output | IO[bytes] | None,
        *,
        asked: Mapping[str, Any],
        settings: Mapping[str, Any] | None = None,
        context: Any = None,
        threads: bool = False,
        retry_failed: bool = False,
        limit: int | None = None,
    ) -> None:
        self.agent, self.rows, self.totals = agent, rows, Totals()
        self.maker = Maker(agent, settings or {})
        self.output = output if isinstance(output, Output) else None
        self.stream = None if isinstance(output, Output) else output
        self._asked = as_recorded(asked, context)
        self._context, self._threads = context, threads
        self._retry_failed, self._limit = retry_failed, limit
        self._manifest = new_manifest(self._asked)
        self._stack = ExitStack()

    def close(self) -> None:
        self._stack.close()

    def open(self, *, read_only: bool = False) -> None:
        """Find the results that the rows have. Nothing is changed until all has been checked."""
        output = self.output
        self.offsets = no_offsets(self.rows.count)
        if output is None:
            file = self.stream or self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self.log = Log(file, self.offsets)
            return
        if output.suffix and output.is_table:
            columns = len(self.rows.columns) + len(self._fields()) + len(Result.__struct_fields__)
            check_writable(output.suffix, self.rows.count, columns)
        if not read_only:
            self._stack.enter_context(output.lock())
        try:
            with reported(output.path):
                self._resume(output, read_only)
                if not read_only:
                    file = self._stack.enter_context(output.results.open("ab", buffering=0))
                    self.log = Log(file, self.offsets, output.results)
        except sqlite3.OperationalError as error:
            raise BatchError(
                f"Cannot sort the results: {error}. Set TMPDIR to a folder with more room."
            ) from None

    def _resume(self, output: Output, read_only: bool) -> None:
        manifest = output.manifest()
        output.check(manifest)
        log = output.path if manifest and manifest.format == 1 else output.results
        has_results = has_content(log) or has_content(output.unused)
        try:
            if manifest is not None and manifest.format == 1:
                settings = [self._asked.get("system prompt"), self._context]
                _format1.check_fingerprint(output, manifest, self.rows, settings)
            elif manifest is not None:
                check_unchanged(output, manifest.asked, self._asked)
        except TableError:
            if has_results:  # Without any, the job may as well begin anew.
                raise
            self._manifest.written = manifest.written if manifest else []
            manifest = None
        if manifest is None:
            if not read_only:
                output.unused.unlink(missing_ok=True)
                output.ids.unlink(missing_ok=True)
                output.save(self._manifest)
            return
        self._manifest = manifest
        if manifest.format == 1 and not read_only:
            _format1.upgrade(output, manifest, self.rows, self._asked)
        self.totals.tokens, self.totals.cost = manifest.tokens, manifest.cost
        with Earlier.read([log, output.unused], self.rows, self._first_ids(), self._again) as found:
            self.offsets = found.count(self.rows.count, self.totals)
            if not read_only:
                found.settle(output, manifest, self.offsets)

    def _again(self, position: int, result: Result) -> bool:
        """Whether to run a row again. A paused thread may have been answered since the last run."""
        if self._limit and position >= self._limit:
            return False
        if result.status == "paused" and self.agent.store.durable:
            return True
        return result.status != "done" and self._retry_failed

    def _first_ids(self) -> Iterator[tuple[str, str]]:
        if self.output is not None:
            yield from _format1.first_ids(self.output, self._manifest, self.rows)

    @property
    def remaining(self) -> int:
        """How many rows within the limit have no result."""
        offsets = self.offsets[: self._limit] if self._limit else self.offsets
        return offsets.count(NO_RESULT)

    def pending(self) -> Generator[list[Pending]]:
        """The rows within the limit that have no result, some at a time."""
        has_files = self.rows.template is not None and self.rows.template.has_files
        end = self._limit or self.rows.count
        with closing(TurnNames(self._manifest.name, self._first_ids())) as names:
            for page in self.rows.pages:
                if page.start >= end:
                    break
                rows = self._pending_in(page, min(len(page.keys), end - page.start), names)
                if has_files:
                    while some := [*map(_with_files, itertools.islice(rows, _FILES_AT_ONCE))]:
                        yield some
                elif some := [*rows]:
                    yield some

    def _pending_in(self, page: RowPage, count: int, names: TurnNames) -> Iterator[Pending]:
        context, offsets, threads = self._context, self.offsets, self._threads
        is_batched = self.agent.model.batched
        for n in range(count):
            given, key, position = page.inputs[n], page.keys[n], page.start + n
            own = given if type(given) is BatchInput else None
            has_thread = threads or (own is not None and own.thread_id is not None)
            name = names.next(key) if key and has_thread else None
            state = own.state if own else None
            if (
                key and is_batched and not has_thread
            ):  # A `BatchModel` tells equal rows apart by it.
                state = {**(state or {}), INPUT_KEY: f"{key}-{names.count(key)}"}
            if offsets[position] != NO_RESULT:
                continue
            tag = position, page.id_of(n), key, own and own.tag
            if key is None:
                yield failed(position, BatchInput("", tag=tag), RowError(page.problems[n]))
            elif own is None:
                yield BatchInput(given, name, context, state, name, tag)
            else:
                yield structs.replace(
                    own,
                    thread_id=own.thread_id or name,
                    context=context if own.context is None else own.context,
                    state=state,
                    key=own.key or name,
                    tag=tag,
                )

    def record(self, item: BatchItem[Any]) -> tuple[int, bytes]:
        """Count an item, and return its row's position and its line."""
        position, id, key, _ = item.tag
        result = Result.of(item, id)
        result.row, result.key = position, key
        if key is not None:
            self.maker.sign(result)
        line = result.encode()
        self.totals.add(result)
        return position, line

    def _fields(self) -> list[str]:
        schema = self.agent.runner.plans.plain.output
        names = [*schema.schema.get("properties", ())] if schema else []
        # A lone "value" may only be the box that is put around a list or a number.
        return [] if names == ["value"] else names

    @contextmanager
    def columns(self) -> Iterator[ResultColumns]:
        with self._reading() as log:
            yield ResultColumns(log, self.offsets, self.totals, self.rows.columns, self._fields())

    @contextmanager
    def _reading(self) -> Iterator[IO[bytes]]:
        if self.output is None:
            yield self.log.file
        else:
            with self.output.results.open("rb") as file:
                yield file

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        with self._reading() as log:
            for position, offset in enumerate(self.offsets):
                if offset != NO_RESULT:
                    yield position, line_at(log, offset)

    def export(self, *, ordered: bool) -> list[str]:
        """Write the output from the results, and return what the user should be told of it."""
        output, notes = self.output, list[str]()
        if output is None:
            return notes
        self.log.write(b"", sync=True)
        if output.suffix is None:
            written = (offset for offset in self.offsets if offset != NO_RESULT)
            if ordered and any(one > next for one, next in itertools.pairwise(written)):
                self._sort(output.results)
            return notes
        with replacing(output.path, like=output.results) as file:
            if output.is_table:
                with self.columns() as columns:
                    table = joined(self.rows, columns)
                    write_table(file, output.suffix, table)
                    notes = table.notes
            else:
                with io.BufferedWriter(gzip.GzipFile("", "wb", 6, file)) as packed:
                    packed.writelines(line for _, line in self._lines())
            file.flush()
            output.check(self._manifest)  # It may have been edited while the job ran.
            # Both are the job's own, since a kill may come before the new one is in place.
            both = (path for path in (output.path, Path(file.name)) if path.exists())
            self._manifest.written = [*map(digest_of, both)]
            output.save(self._manifest)
        return notes

    def _sort(self, path: Path) -> None:
        with replacing(path) as file:
            end = 0
            for position, line in self._lines():
                self.offsets[position] = end
                end += file.write(line)


def _with_files(row: Pending) -> Pending:
    if isinstance(row, BatchItem):
        return row
    parts: Any = row.input
    try:
        parts = [part.load() if isinstance(part, Attachment) else part for part in parts]
    except ValueError as error:
        position, id, _, tag = row.tag
        return failed(position, BatchInput("", tag=(position, id, None, tag)), RowError(str(error)))
    return structs.replace(row, input=parts)
