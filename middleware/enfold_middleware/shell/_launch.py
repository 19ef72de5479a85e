"""Where a shell runs: the command line that starts it in a sandbox, a container or the host."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from enfold import EnfoldError

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# Programs and what they need to start. Most of /etc stays out, as it may hold secrets.
_SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"),
    *("/etc/alternatives", "/etc/ld.so.cache", "/etc/localtime", "/etc/os-release"),
    *("/etc/passwd", "/etc/group", "/etc/nsswitch.conf", "/etc/hosts"),
    *("/etc/ssl/certs", "/etc/pki/tls/certs", "/etc/pki/ca-trust"),
)

# Killing a container's client kills nothing inside. This does, once its input has closed.
_RELAY = (
    'marker=$1; shift; { cat; kill -s KILL 0; } | { "$@"; printf "%s:%d:\\000" "$marker" "$?"; }'
)


class ShellError(EnfoldError):
    """The shell cannot start, or one of its startup commands failed."""


def find_bubblewrap() -> str:
    if (path := shutil.which("bwrap")) is None:
        raise ShellError(
            "Shell's sandbox needs Linux and bubblewrap, and `bwrap` is not on the PATH. Install "
            "it (apt install bubblewrap), pass a container's command_prefix, or run with no "
            'sandbox at all: execution_policy="host".'
        )
    return path


class Launch(Struct, frozen=True, kw_only=True):
    shell: Sequence[str]
    bubblewrap: str | None
    prefix: Sequence[str]
    network: bool
    read_only: Sequence[str]
    cpu_seconds: int
    memory_bytes: int
    tmp_bytes: int | None

    def command(self, workspace: Path, marker: str) -> list[str]:
        env = {"PATH": _PATH, "HOME": str(workspace), "LANG": "C.UTF-8", "TERM": "dumb"}
        inner = [*self.shell]
        if self.prefix:
            env = {k: os.environ[k] for k in ("PATH", "HOME", "XDG_RUNTIME_DIR") if k in os.environ}
            inner = [*self.prefix, "/bin/sh", "-c", _RELAY, "sh", marker, *inner]
        elif self.bubblewrap is not None:
            env["HOME"] = "/tmp"
            inner = [self.bubblewrap, *self._sandbox(str(workspace)), "--", *inner]
        reaper = [sys.executable, "-I", "-S", str(Path(__file__).with_name("_reaper.py"))]
        numbers = map(str, (os.getpid(), self.cpu_seconds, self.memory_bytes))
        return [*reaper, *numbers, *map("=".join, env.items()), "--", *inner]

    def _sandbox(self, workspace: str) -> list[str]:
        options = ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
        # Read-only, or a sandbox that root starts could write the kernel's settings.
        options += ["--proc", "/proc", "--remount-ro", "/proc", "--dev", "/dev"]
        # These folders are held in memory, as are /dev and /, which end up read-only.
        size = [] if self.tmp_bytes is None else ["--size", str(self.tmp_bytes)]
        options += [*size, "--tmpfs", "/tmp", *size, "--tmpfs", "/dev/shm"]
        if size:  # in a user namespace of its own, a command could mount another such folder
            options += ["--unshare-user", "--disable-userns"]
        for path in _SYSTEM:
            options += ["--ro-bind-try", path, path]
        if self.network:
            options += ["--share-net", "--ro-bind-try", "/etc/resolv.conf", "/etc/resolv.conf"]
        # A folder is mounted before what is inside it, which it would otherwise hide.
        mounts = {workspace: "--bind"} | dict.fromkeys(self.read_only, "--ro-bind")
        for path in sorted(mounts):
            options += [mounts[path], path, path]
        return [*options, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", workspace]
