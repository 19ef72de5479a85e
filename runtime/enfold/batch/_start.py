"""Choosing the kind of batch that `agent.batch` gives."""

from __future__ import annotations

from typing import Any, cast

from .._launch.runner import Runnable
from ._batch import Batch
from ._items import is_frame
from ._options import BatchOptions, EngineOptions


def start_batch(agent: Runnable, inputs: Any, options: BatchOptions) -> Batch[Any]:
    for_rows = BatchOptions.__optional_keys__ - EngineOptions.__optional_keys__
    if is_frame(inputs) or any(options.get(name) is not None for name in for_rows):
        from .jobs import TableBatch

        return TableBatch(agent, inputs, **options)
    others = {name: value for name, value in options.items() if name not in for_rows}
    return Batch(agent, inputs, **cast(EngineOptions, others))
