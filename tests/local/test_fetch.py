"""The first use of the default model."""

import pty
import re
import select
import subprocess
import sys
import termios

import anyio
import pytest

from enfold import Agent, MissingExtraError, ModelError, task_group
from enfold.models import LocalModel
from enfold.models._local import _cache

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("one_thread")]


def ask():
    return Agent(LocalModel(max_tokens=4, ignore_eos=True)).run("hi")


def cached():
    files = _cache.default_path().parent.iterdir()
    return sorted(path.name for path in files if path.suffix != ".lock")


def fetch_in_a_process(**options):
    command = [sys.executable, "-m", "enfold.models._local._fetch", _cache.default_path()]
    return subprocess.Popen(command, **options)


@pytest.mark.slow
async def test_concurrent_first_uses_download_once(hub, tiny_gguf, capfd):
    with fetch_in_a_process() as other:
        async with task_group() as group:
            for _ in range(5):
                group.start_soon(ask)
    assert (other.returncode, hub.downloads) == (0, 1)
    assert cached() == ["granite-4.0-350m-Q8_0.gguf"]
    assert _cache.default_path().read_bytes() == tiny_gguf.read_bytes()
    out, err = capfd.readouterr()
    assert (out, err.count("This happens once")) == ("", 1)


@pytest.mark.slow
async def test_cancelling_kills_the_download_and_the_next_use_recovers(hub):
    hub.stall = True
    async with task_group() as group:
        group.start_soon(ask)
        assert await anyio.to_thread.run_sync(hub.stalled.wait, 60)
        group.cancel_scope.cancel()
    assert hub.client_left.wait(20)
    assert not _cache.default_path().exists()

    hub.stall = False
    assert (await ask()).usage.output_tokens == 4
    assert cached() == ["granite-4.0-350m-Q8_0.gguf"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"], indirect=True)
async def test_a_failed_download_names_the_cause_and_leaves_nothing(hub):
    del hub.files["model.safetensors"]
    with pytest.raises(ModelError, match=r"(?s)Could not fetch ibm-granite.*local:PATH"):
        await ask()
    assert cached() == []


async def test_a_missing_extra_is_reported_before_any_download(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(MissingExtraError, match=r'pip install ".\[local\]"'):
        await ask()
    assert hub.downloads == 0


@pytest.mark.slow
def test_a_terminal_shows_the_progress(hub):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    shown = b""
    with (
        open(ours, "rb", buffering=0) as screen,
        open(theirs, "wb") as terminal,
        fetch_in_a_process(stderr=terminal) as process,
    ):
        while process.poll() is None or select.select([screen], [], [], 0)[0]:
            if select.select([screen], [], [], 0.1)[0]:
                shown += screen.read(4096)
    assert re.search(rb"model\.safetensors.*100%", shown)
