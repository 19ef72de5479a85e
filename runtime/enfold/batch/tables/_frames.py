"""Rows that are already in Python: a data frame, or any iterable."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..._support.extras import needs_extra
from ._page import PAGE_ROWS, Page, TableError, Wanted, as_text, distinct, paged


class Frame:
    """A pandas, Polars or Arrow table, or any other that narwhals knows."""

    name = "the table"

    def __init__(self, native: Any) -> None:
        with needs_extra("tables"):
            import narwhals.stable.v2 as narwhals
        self._narwhals = narwhals
        frame = narwhals.from_native(native, pass_through=True)
        if not isinstance(frame, narwhals.DataFrame):
            raise TypeError(
                "A batch takes a pandas, Polars or Arrow table that is in memory, and this "
                f"{type(native).__name__} is not one. Collect or convert it first."
            )
        self._frame = frame
        self.header = [str(name) for name in frame.columns]

    def pages(self, wanted: Wanted) -> Iterator[Page]:
        header = self.header
        if wanted.absent_from(header):
            raise TableError(f"In the table, {wanted.lacking(header)}")
        for start in range(0, len(self._frame), PAGE_ROWS):
            part = self._frame[start : start + PAGE_ROWS]
            columns = _Columns(dict(zip(distinct(header), part.iter_columns(), strict=True)))
            yield Page(range(start, start + len(part)), columns, unit="row", source=self.name)

    def with_columns(self, columns: Mapping[str, list[Any]], types: Mapping[str, type]) -> Any:
        """The table with these columns after its own. It keeps its kind and its index."""
        narwhals, backend = self._narwhals, self._frame.implementation
        is_pandas = backend.is_pandas_like()
        dtypes = {str: narwhals.String(), int: narwhals.Int64(), float: narwhals.Float64()}
        series = []
        for name, values in columns.items():
            dtype = None if is_pandas or name not in types else dtypes[types[name]]
            kinds = {type(value) for value in values} - {type(None)}
            try:
                if len(kinds) > 1 and not is_pandas:
                    values = _of_one_type(values, kinds)
                series.append(narwhals.new_series(name, values, dtype, backend=backend))
            except Exception:  # Each library has its own errors for nested values that differ.
                series.append(narwhals.new_series(name, _of_one_type(values), backend=backend))
        return self._frame.with_columns(*series).to_native()


def _of_one_type(values: list[Any], kinds: set[type] | None = None) -> list[Any]:
    convert = float if kinds == {int, float} else as_text
    return [None if value is None else convert(value) for value in values]


class _Columns(Mapping[str, list[Any]]):
    """Converts only the columns that are used."""

    def __init__(self, series: Mapping[str, Any]) -> None:
        self._series = series

    def __iter__(self) -> Iterator[str]:
        return iter(self._series)

    def __len__(self) -> int:
        return len(self._series)

    def __getitem__(self, name: str) -> list[Any]:
        series = self._series[name]
        pairs = zip(series.to_list(), series.is_null().to_list(), strict=True)
        values: list[Any] = [None if is_null else value for value, is_null in pairs]
        if str(series.dtype) == "Float32":  # Widened directly, 0.1 would be 0.10000000149.
            return [None if value is None else float(f"{value:.7g}") for value in values]
        # pandas keeps a list that came from Parquet as an array.
        return [value.tolist() if hasattr(value, "tolist") else value for value in values]


class Records:
    """The items of an iterable. A dict is a row's fields, and anything else is its `input`."""

    name = "the input"

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = items

    def pages(self, wanted: Wanted) -> Iterator[Page]:
        takes_messages = wanted.required[:1] == ["input"]

        def fields(item: Any) -> Mapping[str, Any]:
            if not isinstance(item, Mapping) or (takes_messages and "role" in item):
                return {"input": item}
            return {str(name): value for name, value in item.items()}

        return paged(((n, fields(item), None, 0) for n, item in enumerate(self._items)), "item")
