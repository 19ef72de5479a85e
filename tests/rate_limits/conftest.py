import pytest

from support.redis import running_redis


@pytest.fixture(scope="session")
def redis():
    with running_redis() as server:
        yield server
