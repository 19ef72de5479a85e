import tempfile

import pytest

from support.shell import Sleepers, needs_bubblewrap


@pytest.fixture(
    params=[
        pytest.param({}, id="sandbox", marks=needs_bubblewrap),
        pytest.param({"execution_policy": "host"}, id="host"),
        pytest.param({"command_prefix": ["env"], "shell_command": "/bin/sh"}, id="prefix"),
    ]
)
def place(request):
    return request.param


@pytest.fixture
def sleepers():
    sleepers = Sleepers()
    yield sleepers
    for process in sleepers.alive():
        process.kill()


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Where temporary workspaces go."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder
