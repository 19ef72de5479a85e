"""`agent.batch` over a table or rows of fields, and with an output to resume from."""

from __future__ import annotations

import os
import warnings
from collections.abc import AsyncIterable
from contextlib import suppress
from typing import Any, Self, Unpack

from msgspec import structs

from ..._api.requests import OutputT
from ..._launch.runner import Runnable
from ...errors import MissingExtraError
from ...messages import NO_USAGE
from .._cap import listed_price
from .._items import BatchItem, BatchStoppedError, is_frame
from .._options import EngineOptions, check_count, check_inputs
from ..tables import Frame, Records
from ._job import Job
from ._output import Output
from ._rows import Rows
from ._running import JobBatch
from ._template import Template


class TableBatch(JobBatch[OutputT]):
    """Gives the items of the rows that run now. An item's `index` is its row's position."""

    def __init__(
        self,
        agent: Runnable,
        inputs: Any,
        *,
        prompt: str | None = None,
        id_column: str | None = None,
        file_root: str | os.PathLike[str] | None = None,
        context: Any = None,
        output: str | os.PathLike[str] | None = None,
        retry_failed: bool = False,
        limit: int | None = None,
        **options: Unpack[EngineOptions],
    ) -> None:
        self._frame = Frame(inputs) if is_frame(inputs) else None
        if self._frame is None:
            check_inputs(inputs)
        if limit is not None:
            check_count("limit", limit)
        schema = agent.runner.plans.plain.output
        asked: dict[str, Any] = {"prompt": prompt, "agent's system prompt": agent.system_prompt}
        asked |= {"agent's output type": schema and schema.schema}
        job = Job(
            agent,
            Rows(
                None if prompt is None else Template(prompt),
                id_column,
                in_memory=True,
                file_root=file_root,
            ),
            None if output is None else Output(output),
            asked=asked,
            context=context,
            threads=output is not None and agent.store.durable,
            retry_failed=retry_failed,
            limit=limit,
        )
        with suppress(MissingExtraError):
            # A later run with a cap can count only what these results say that they cost.
            if options.get("price") is None and listed_price(agent.model, NO_USAGE) is not None:
                options["price"] = listed_price
        super().__init__(job, **options)
        self._given, self._ordered = inputs, options.get("ordered", False)
        self._table: Any = None
        self._is_open = False

    async def __aenter__(self) -> Self:
        self._check_unused()
        given = self._given
        if isinstance(given, AsyncIterable):
            given = [one async for one in given]
        # An iterator may be tied to this thread, as a database cursor is.
        source = self._frame or Records([*given])
        try:
            await self._in_thread(self._open, source)
            self._warn_of_other_makers()
            await super().__aenter__()
        except BaseException:
            self.job.close()
            raise
        self._is_open = True
        return self

    def _open(self, source: Frame | Records) -> None:
        output = self.job.output
        self.job.rows.read(source, keep_columns=output is not None and output.is_table)
        self.job.open()

    def _warn_of_other_makers(self) -> None:
        if others := self.job.maker.others_in(self.job.totals):
            warnings.warn(
                f"The output has {others:,} result(s) of another model or other settings, which "
                "are kept. See its `model` and `settings`, or choose another output.",
                stacklevel=3,
            )

    async def __aexit__(self, kind: type[BaseException] | None, *exc_info: Any) -> None:
        try:
            await super().__aexit__(kind, *exc_info)
        finally:
            self._is_open = False
            for note in await self._in_thread(self._close):
                warnings.warn(note, stacklevel=2)

    def _close(self) -> list[str]:
        try:
            if self._write_failed:
                return []
            self._make_table()
            return self.job.export(ordered=self._ordered)
        finally:
            self.job.close()

    def _make_table(self) -> None:
        if self._frame is not None and self._table is None:
            self.job.rows.columns |= dict.fromkeys(self._frame.header)  # It may have no rows.
            with self.job.columns() as columns:
                values = columns.read(0, self.job.rows.count, columns.getters)
                self._table = self._frame.with_columns(values, columns.types)

    async def __anext__(self) -> BatchItem[OutputT]:
        item = await super().__anext__()
        position, id, _, tag = item.tag
        return structs.replace(item, index=position, tag=id if tag is None else tag)

    async def table(self) -> Any:
        if self._frame is None:
            return await super().table()
        if self._scope is None:
            async with self:
                return await self._finished_table()
        return await self._finished_table() if self._is_open else self._table

    async def _finished_table(self) -> Any:
        stopped = None
        try:
            async for _ in self:
                pass
        except BatchStoppedError as error:  # Raising it would lose the rows that were paid for.
            stopped = error
        await self._in_thread(self._make_table)
        if stopped is not None:
            warnings.warn(f"{stopped} The other rows are 'pending'.", stacklevel=3)
        return self._table
