"""Jobs: batches over rows, whose results are kept so that no row is paid for twice.

A `Job` has the rows and the files, and a `JobBatch` runs it. This serves `enfold batch` and
`agent.batch`, and is not part of the public API.
"""

from .._options import EngineOptions
from ._job import Job
from ._output import Output, released_suffixes
from ._python import TableBatch
from ._results import Result, Totals
from ._rows import Rows
from ._running import JobBatch
from ._template import Template

__all__ = [
    "EngineOptions",
    "Job",
    "JobBatch",
    "Output",
    "Result",
    "Rows",
    "TableBatch",
    "Template",
    "Totals",
    "released_suffixes",
]
