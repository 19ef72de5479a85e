"""A real Redis or Valkey server for tests, started from the installed binary."""

import contextlib
import shutil
import signal
import socket
import subprocess
import tempfile
import time

import pytest

PASSWORD = "s3cret-pw"


def find_binary():
    return shutil.which("valkey-server") or shutil.which("redis-server")


class Redis:
    """A server on a free loopback port, which saves nothing."""

    def __init__(self, binary, folder):
        self._binary, self._folder = binary, folder
        self._process = None
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}"

    def start(self):
        options = f"--bind 127.0.0.1 --port {self.port} --requirepass {PASSWORD} --logfile log"
        command = [self._binary, *options.split(), "--save", ""]
        self._process = subprocess.Popen(command, cwd=self._folder)
        deadline = time.monotonic() + 60
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.01)
        with open(f"{self._folder}/log") as log:
            raise RuntimeError(f"Redis did not start:\n{log.read()}")

    def crash(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait(60)
            self._process = None

    @contextlib.contextmanager
    def frozen(self):
        """Within the block the server keeps its sockets open, and answers nothing."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def running_redis():
    """A running server, for a fixture to yield. Skips the test if there can be none."""
    pytest.importorskip("coredis", reason='coredis is not installed: pip install ".[redis]"')
    if (binary := find_binary()) is None:
        pytest.skip("neither valkey-server nor redis-server is on the PATH")
    with tempfile.TemporaryDirectory(prefix="enfold-redis-") as folder:
        server = Redis(binary, folder)
        try:
            server.start()
            yield server
        finally:
            server.crash()
