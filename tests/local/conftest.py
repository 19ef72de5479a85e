import threading

import pytest

from enfold.models._local import _engine
from enfold.models._local._convert import convert
from support.tiny_model import Hub, tiny_files


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    for name, data in tiny_files().items():
        (folder / name).write_bytes(data)
    convert(folder, folder / "tiny.gguf")
    return folder / "tiny.gguf"


@pytest.fixture
def one_thread(monkeypatch):
    """On a busy machine, llama.cpp's threads spend their time waiting for each other."""
    monkeypatch.setattr(_engine, "_MAX_THREADS", 1)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty cache, and a hub that serves a tiny model in place of the default one."""
    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
        monkeypatch.setenv("ENFOLD_CACHE", str(tmp_path / "cache"))
        thread = threading.Thread(target=hub.serve_forever, args=(0.01,))
        thread.start()
        yield hub
        hub.shutdown()
        thread.join()
