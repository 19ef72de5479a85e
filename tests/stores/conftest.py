import pytest

from enfold.stores import MemoryStore, open_store
from support.postgres import running_postgres


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as server:
        yield server


def new_location(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres").fresh_dsn()
    return str(tmp_path / "threads.db")


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    """The path or DSN of a durable store that does not exist yet."""
    return new_location(request, tmp_path)


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def any_store(request, tmp_path):
    """A store of each kind, not yet open."""
    if request.param == "memory":
        return MemoryStore()
    return open_store(new_location(request, tmp_path))
