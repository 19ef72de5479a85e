"""Tests marked `anyio` run on asyncio and on trio; tests marked `trio` can use its virtual clock.

ENFOLD_TEST_LOOP=uvloop or =eager swaps the asyncio half for that variant. In CI, a skip fails,
unless it is for the recorded data, which is not part of the repository.
"""

import asyncio
import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"
NO_RECORDINGS = "the recorded data in ../shared is not here"


def eager_loop():
    loop = asyncio.new_event_loop()
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


ASYNCIO_OPTIONS = {
    "plain": {},
    "uvloop": {"use_uvloop": True},
    "eager": {"loop_factory": eager_loop},
}


@pytest.fixture
def asyncio_backend():
    return "asyncio", ASYNCIO_OPTIONS[os.environ.get("ENFOLD_TEST_LOOP", "plain")]


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request, asyncio_backend):
    return "trio" if request.param == "trio" else asyncio_backend


@pytest.fixture(scope="session")
def shared():
    """The folder of recorded data beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip(NO_RECORDINGS)
    return SHARED


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI") and NO_RECORDINGS not in str(report.longrepr):
        report.outcome = "failed"
        report.longrepr = f"A skip is a failure in CI: {report.longrepr}"
    return report
