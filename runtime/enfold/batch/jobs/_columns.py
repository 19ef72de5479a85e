"""A job's results as columns, beside those of its input."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import IO, Any

from ...messages import Usage
from ..tables import Table, as_text
from ._log import NO_RESULT, line_at
from ._results import Result, Totals, decode_result
from ._rows import Rows

_PENDING = Result("", "pending", None, None, {})

Getter = Callable[[Result], Any]


class ResultColumns:
    """`fields` are those that a structured answer is known to have. Others are found in `log`."""

    def __init__(
        self,
        log: IO[bytes],
        offsets: array[int],
        totals: Totals,
        taken: Iterable[str],
        fields: Iterable[str],
    ) -> None:
        self._log, self._offsets = log, offsets
        self._taken = {name.casefold() for name in taken}
        names = dict.fromkeys(fields)
        for result in self._results(0, len(offsets) if totals.has_structures else 0):
            if isinstance(result.output, dict):
                names |= dict.fromkeys(result.output)
        fixed: list[tuple[str, type, Getter]] = [
            ("output", str, _output),
            ("status", str, attrgetter("status")),
            ("error", str, attrgetter("error")),
            *((name, int, _usage(name)) for name in Usage.__struct_fields__),
            ("cost", float, attrgetter("cost")),
            ("model", str, attrgetter("model")),
            ("settings", str, _settings),
        ]
        if totals.has_threads:
            fixed.append(("thread_id", str, attrgetter("thread_id")))
        named = [(self.free_name(name), kind, getter) for name, kind, getter in fixed]
        self.types = {name: kind for name, kind, _ in named}
        self.getters = {self.free_name(name): _field(name) for name in names}
        self.getters |= {name: getter for name, _, getter in named}

    def free_name(self, name: str) -> str:
        """A column never replaces another. A spreadsheet tells no names apart by case."""
        while name.casefold() in self._taken:
            name = f"result_{name}"
        self._taken.add(name.casefold())
        return name

    def _results(self, start: int, stop: int) -> Iterator[Result]:
        for position in range(start, stop):
            offset = self._offsets[position]
            yield _PENDING if offset == NO_RESULT else decode_result(line_at(self._log, offset))

    def read(self, start: int, stop: int, names: Iterable[str]) -> dict[str, list[Any]]:
        wanted = [name for name in names if name in self.getters]
        results = [*self._results(start, stop)] if wanted else []
        return {name: [*map(self.getters[name], results)] for name in wanted}


def _output(result: Result) -> str | None:
    output = result.output
    return output if output is None or type(output) is str else as_text(output)


def _settings(result: Result) -> str | None:
    return None if len(result.settings) <= len("{}") else str(result.settings, "utf-8")


def _usage(name: str) -> Getter:
    return lambda result: result.usage.get(name)


def _field(name: str) -> Getter:
    return lambda result: result.output.get(name) if isinstance(result.output, dict) else None


def joined(rows: Rows, results: ResultColumns) -> Table:
    """The input's columns and then the results'. With several files, the last names the file."""
    source = [results.free_name("source")] if len(rows.sources) > 1 else []

    def pages(names: Sequence[str]) -> Iterator[Mapping[str, Sequence[Any]]]:
        start = 0
        for page in rows.table:
            columns: dict[str, Sequence[Any]] = {**results.read(start, start + len(page), names)}
            for name in names:
                if name in page.columns:
                    columns[name] = page.columns[name]
                elif name not in columns:
                    columns[name] = [page.source if name in source else None] * len(page)
            start += len(page)
            yield columns

    return Table([*rows.columns, *results.getters, *source], results.types, pages)
