import pytest

from enfold.stores import MemoryStore, open_store
from support.postgres import running_postgres


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as server:
        yield server


@pytest.fixture
def location(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres").fresh_dsn()
    return str(tmp_path / "threads.db")


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def connect(request, tmp_path):
    """Gives a store on the same data at each call, as each replica has one of its own."""
    if request.param == "memory":
        store = MemoryStore()
        return lambda: store
    if request.param == "postgres":
        dsn = request.getfixturevalue("postgres").fresh_dsn()
        return lambda: open_store(dsn)
    return lambda: open_store(tmp_path / "threads.db")
