"""Reading and writing Parquet. A column that goes from one to the other stays in Arrow."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..._values.input import encodable
from ._page import MISSING, PAGE_ROWS, PAGE_SIZE, BadFile, Formatted, Page, as_text, distinct

if TYPE_CHECKING:
    from ._writers import Table

_GROUP_ROWS, _GROUP_BYTES = 2**15, 2**24  # A row group is held in memory until it is written.
_MISFIT = (pa.ArrowException, OverflowError, TypeError, ValueError)


class ArrowColumn(Sequence[Any]):
    """An array whose values become Python's only if they are asked for."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self._values: list[Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrowColumn, (self.array,)

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Any) -> Any:
        return self._converted()[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._converted())

    def _converted(self) -> list[Any]:
        if self._values is None:
            self._values = _values(self.array)
        return self._values


def _values(array: Any) -> Any:
    if pa.types.is_float32(array.type):  # Widened directly, 0.1 would be 0.10000000149.
        array = array.cast(pa.string()).cast(pa.float64())
    try:
        return array.to_pylist(maps_as_pydicts="strict")
    except KeyError:  # a map that has a key twice
        return array.to_pylist()
    except (ValueError, OverflowError):  # a time that Python's types cannot hold
        return array.cast(pa.string()).to_pylist()


def parquet_pages(file: IO[bytes]) -> Iterator[Page]:
    try:
        table = pq.ParquetFile(file, buffer_size=2**16, pre_buffer=False)
        facts, names, first = table.metadata, distinct(table.schema_arrow.names), 1
        size = sum(facts.row_group(n).total_byte_size for n in range(facts.num_row_groups))
        rows = max(1, min(PAGE_ROWS, PAGE_SIZE * facts.num_rows // max(size, 1)))
        for batch in table.iter_batches(rows, use_threads=False):
            columns = dict(zip(names, map(ArrowColumn, batch.columns), strict=True))
            yield Page(range(first, first + len(batch)), columns, unit="row")
            first += len(batch)
    except (pa.ArrowException, OSError) as error:
        raise BadFile(
            None, f"this is no Parquet file that can be read ({error}). See --format."
        ) from None


def write_parquet(file: IO[bytes], table: Table) -> None:
    schema = _schema(table)
    held: list[Any] = []
    rows = size = 0
    with pq.ParquetWriter(file, schema) as writer:
        for columns in table.pages(table.names):
            arrays = [_fitted(columns[field.name], field.type) for field in schema]
            held.append(pa.record_batch(arrays, schema=schema))
            rows, size = rows + len(held[-1]), size + held[-1].nbytes
            if rows >= _GROUP_ROWS or size >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(held))
                held, rows, size = [], 0, 0
        if held:
            writer.write_table(pa.Table.from_batches(held))


def _schema(table: Table) -> Any:
    """Each column has the one type that holds all of its values, or else is text."""
    known: Mapping[type, Any] = {str: pa.string(), int: pa.int64(), float: pa.float64()}
    types = {name: known[kind] for name, kind in table.types.items()}
    unknown = [name for name in table.names if name not in types]
    as_texts: set[str] = set()
    has_large_numbers: set[str] = set()
    for columns in table.pages(unknown):
        for name in columns.keys() - as_texts:
            try:
                array = _array(columns[name])
                types[name] = _either(types.get(name, pa.null()), array.type)
            except _MISFIT:
                as_texts.add(name)
                continue
            if pa.types.is_integer(array.type) and not _fits(array, pa.float64()):
                has_large_numbers.add(name)
    for name in unknown:
        kind = types.get(name, pa.null())
        inexact = name in has_large_numbers and pa.types.is_floating(kind)
        # Parquet has no form for an object without fields.
        if name in as_texts or inexact or pa.types.is_null(kind) or "struct<>" in str(kind):
            types[name] = pa.string()
    return pa.schema([(name, types[name]) for name in table.names])


def _fits(array: Any, kind: Any) -> bool:
    try:
        array.cast(kind)
    except _MISFIT:
        return False
    return True


def _either(one: Any, other: Any) -> Any:
    if one == other:
        return one
    schemas = [pa.schema([("value", kind)]) for kind in (one, other)]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type


def _array(column: Sequence[Any], kind: Any = None) -> Any:
    if isinstance(column, ArrowColumn):
        if kind in (None, column.array.type):
            return column.array
        if kind != pa.string():  # Arrow's text of a duration is a bare count of its units.
            return column.array.cast(kind)
    kinds = set(map(type, column))
    if Formatted in kinds or type(MISSING) in kinds:
        column = [_plain(value) for value in column]
    # Arrow would make a number of true, and a date of a date with a time.
    names = {one.__name__ for one in kinds}
    if {"date", "datetime"} <= names or ("bool" in names and names & {"int", "float"}):
        raise TypeError("The column has values of several types.")
    return pa.array(column, kind)


def _plain(value: Any) -> Any:
    if isinstance(value, Formatted):  # One such as 007 or 555-0100 is a code, and no amount.
        return value.text if re.search(r"^0\d|\d[- ]\d", value.text) else value.number
    return None if value is MISSING else value


def _fitted(column: Sequence[Any], kind: Any) -> Any:
    try:
        return _array(column, kind)
    except _MISFIT:
        if kind != pa.string():
            return _array([*column], kind)
        texts = (None if _plain(one) is None else encodable(as_text(one)) for one in column)
        return pa.array([*texts], kind)
