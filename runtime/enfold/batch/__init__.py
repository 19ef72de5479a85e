"""Running one agent over many inputs, in this process or on a Dask cluster."""

from ._batch import Batch
from ._items import (
    BatchError,
    BatchInput,
    BatchItem,
    BatchStoppedError,
    CapReachedError,
    IncompleteError,
    RowError,
    WorkerLostError,
)
from ._options import BatchOptions

__all__ = [
    "Batch",
    "BatchError",
    "BatchInput",
    "BatchItem",
    "BatchOptions",
    "BatchStoppedError",
    "CapReachedError",
    "IncompleteError",
    "RowError",
    "WorkerLostError",
]
