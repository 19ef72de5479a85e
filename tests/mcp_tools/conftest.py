import pytest

from support.mcp import Scripted, http_server, text


@pytest.fixture(scope="package")
def url():
    with http_server() as url:
        yield url


@pytest.fixture(scope="package")
def url_with_sessions():
    with http_server("sessions") as url:
        yield url


@pytest.fixture
def server():
    with Scripted(text("paid")) as server:
        yield server
