"""Choosing and configuring a store."""

import subprocess
import sys

import pytest

from enfold.errors import StoreError
from enfold.stores import SQLiteStore, open_store


@pytest.mark.parametrize(
    "dsn", ["postgresql://127.0.0.1/db", "postgres://127.0.0.1/db\n", "host=127.0.0.1 dbname=db"]
)
def test_a_dsn_means_postgres(dsn):
    pytest.importorskip("psycopg")
    assert repr(open_store(dsn)) == "PostgresStore('host=127.0.0.1 dbname=db')"


def test_a_path_means_sqlite(tmp_path):
    for path in tmp_path / "threads.db", tmp_path / "user=me" / "threads":
        assert open_store(path).path == open_store(str(path)).path == path


@pytest.mark.parametrize("location", ["mysql://me:hunter@127.0.0.1/db", "sqlite:///t.db", ""])
def test_anything_else_is_refused(location):
    with pytest.raises(StoreError, match="file") as caught:
        open_store(location)
    assert "hunter" not in str(caught.value)


@pytest.mark.parametrize(
    ("path", "settings", "message"),
    [
        (":memory:", {}, "MemoryStore"),
        ("sqlite:///t.db", {}, "not a URL"),
        ("t.db", {"timeout": 0}, "timeout"),
        ("t.db", {"lease_ttl": float("inf")}, "lease_ttl"),
        ("t.db", {"lease_wait": -1}, "lease_wait"),
    ],
)
def test_bad_settings_are_refused(path, settings, message):
    with pytest.raises(ValueError, match=message):
        SQLiteStore(path, **settings)


def test_no_database_driver_is_imported_until_it_is_needed():
    code = "import enfold.stores, sys; assert not {'sqlite3', 'psycopg'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
