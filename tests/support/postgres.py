"""A real PostgreSQL server for tests, started from the installed binaries."""

import contextlib
import glob
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

PASSWORD = "s3cret-pw"


def find_binaries():
    """The folder that has initdb and postgres. Debian keeps them off the PATH."""
    on_path = [os.path.realpath(found)] if (found := shutil.which("initdb")) else []
    debian = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"), reverse=True)
    folders = [Path(initdb).parent for initdb in on_path + debian]
    return next((folder for folder in folders if (folder / "postgres").exists()), None)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Postgres:
    """A server on a free loopback port, with its data in a temporary folder."""

    def __init__(self, binaries):
        self._binaries = binaries
        self._folder = Path(tempfile.mkdtemp(prefix="enfold-postgres-"))
        self._schemas = itertools.count()
        self._process = None
        self._as_user = {"cwd": self._folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            import pwd

            nobody = pwd.getpwnam("nobody")
            self._as_user |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self._folder, nobody.pw_uid, nobody.pw_gid)
        self.port = free_port()
        self.dsn = f"postgresql://enfold:{PASSWORD}@127.0.0.1:{self.port}/postgres"

    def create(self):
        password = self._folder / "password"
        password.write_text(PASSWORD)
        password.chmod(0o644)
        options = "-D data -U enfold --pwfile password -A password -E UTF8 --no-locale --no-sync"
        command = [self._binaries / "initdb", *options.split()]
        done = subprocess.run(command, capture_output=True, text=True, **self._as_user)
        assert done.returncode == 0, done.stderr

    def start(self):
        # fsync guards against a crash of the machine, which no test brings about.
        options = f"-D data -h 127.0.0.1 -p {self.port} -c unix_socket_directories= -c fsync=off"
        with open(self._folder / "log", "a") as log:
            command = [self._binaries / "postgres", *options.split()]
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._as_user)
        self._wait_for(self._process, self.dsn)

    def _wait_for(self, process, dsn):
        import psycopg

        deadline = time.monotonic() + 60
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(psycopg.OperationalError):
                return self.execute("SELECT 1", dsn)
            time.sleep(0.02)
        raise RuntimeError(f"The server did not start:\n{(self._folder / 'log').read_text()}")

    def crash(self):
        """Stop without a checkpoint, so that the next start has to recover from the log."""
        if self._process is not None:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait(60)
            self._process = None

    @contextlib.contextmanager
    def frozen(self):
        """Within the block the server keeps its sockets open, and answers nothing."""
        import psutil

        server = psutil.Process(self._process.pid)
        server.suspend()  # first, so that it starts no more children
        stopped = [server, *server.children()]
        try:
            for process in stopped:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
            yield
        finally:
            for process in stopped:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.resume()

    @contextlib.contextmanager
    def behind_pgbouncer(self):
        """The DSN of a new schema, through a pool of three connections in transaction mode."""
        binary = shutil.which("pgbouncer", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
        if binary is None:
            pytest.skip("PgBouncer is not installed")
        schema, port = self.fresh_dsn().rpartition("%3D")[2], free_port()
        files = {
            "users": f'"enfold" "{PASSWORD}"\n',
            "pgbouncer.ini": f"""[databases]
postgres = host=127.0.0.1 port={self.port} connect_query='SET search_path = {schema}'
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = plain
auth_file = users
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
""",
        }
        for name, text in files.items():
            (self._folder / name).write_text(text)
            (self._folder / name).chmod(0o644)
        dsn = self.dsn.replace(f":{self.port}/", f":{port}/")
        with open(self._folder / "log", "a") as log:
            pool = subprocess.Popen([binary, "pgbouncer.ini"], stderr=log, **self._as_user)
        try:
            self._wait_for(pool, dsn)
            yield dsn
        finally:
            pool.kill()
            pool.wait(60)

    def remove(self):
        self.crash()
        shutil.rmtree(self._folder)

    def execute(self, statement, dsn=None):
        import psycopg

        with psycopg.connect(dsn or self.dsn, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def fresh_dsn(self):
        """The DSN of a new, empty schema."""
        schema = f"test_{next(self._schemas)}"
        self.execute(f"CREATE SCHEMA {schema}")
        return f"{self.dsn}?options=-csearch_path%3D{schema}"


@contextlib.contextmanager
def running_postgres():
    """A running server, for a fixture to yield. Skips the test if there can be none."""
    pytest.importorskip("psycopg", reason='psycopg is not installed: pip install ".[postgres]"')
    binaries = find_binaries()
    if binaries is None:
        pytest.skip("PostgreSQL is not installed: no initdb on the PATH or in /usr/lib/postgresql")
    server = Postgres(binaries)
    try:
        server.create()
        server.start()
        yield server
    finally:
        server.remove()
