"""Choosing a store from a setting or a command line."""

from __future__ import annotations

import os
import re

from ..errors import StoreError
from ._base import Store

_URL = re.compile(r"\s*([A-Za-z][\w+.-]*)://")
_PAIRS = re.compile(r"(^|\s)(host|hostaddr|dbname|user|password|service)\s*=")


def open_store(location: str | os.PathLike[str], *, create: bool = True) -> Store:
    """A `PostgresStore` for a DSN, or a `SQLiteStore` for a path. It connects on first use.

    With `create=False`, a store that does not exist yet is an error.
    """
    text = os.fspath(location)
    url = _URL.match(text)
    if url and url[1] not in ("postgresql", "postgres"):
        raise StoreError(
            f"There is no store for {url[1]}:// addresses. "
            "Give the plain path of a SQLite file, or a postgresql:// DSN."
        )
    if url or (isinstance(location, str) and _PAIRS.search(text)):
        from ._postgres import PostgresStore

        return PostgresStore(text.strip(), create=create)
    from ._sqlite import SQLiteStore

    try:
        return SQLiteStore(text, create=create)
    except ValueError as error:
        raise StoreError(str(error)) from None
