"""Reading and writing tables, a page of rows at a time. Nothing here knows of agents.

This serves `enfold batch` and `agent.batch`, and is not part of the public API.
"""

from ._files import FORMATS, Files
from ._frames import Frame, Records
from ._page import MISSING, Page, Source, TableError, Wanted, as_text, field_name, is_empty, path_of
from ._writers import TABLE_WRITERS, Table, check_writable, write_table

__all__ = [
    "FORMATS",
    "MISSING",
    "TABLE_WRITERS",
    "Files",
    "Frame",
    "Page",
    "Records",
    "Source",
    "Table",
    "TableError",
    "Wanted",
    "as_text",
    "check_writable",
    "field_name",
    "is_empty",
    "path_of",
    "write_table",
]
