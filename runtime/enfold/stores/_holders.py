"""Telling whether the process that holds a lease has died.

Only a process on this machine can be looked at. Every doubt counts as "alive": the lease then
has to expire.
"""

from __future__ import annotations

import functools
import os
import socket
from pathlib import Path

live_tokens: set[str] = set()
"""The leases that this process holds, or is about to, in any store."""


def this_process() -> str:
    """The name under which this process holds leases: pid, start time and machine."""
    return _name(os.getpid())


def is_dead(holder: str, token: str) -> bool:
    if holder == this_process():
        return token not in live_tokens  # its run has ended, and the release did not get through
    pid, started, machine = holder.split(" ", 2)
    if os.name != "posix" or machine != this_process().split(" ", 2)[2]:
        return False
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass  # it is there, and another user's
    found = _stat(pid) if started != "-" else None
    # A zombie has been killed and not yet reaped. Another start time means a reused pid.
    return found is not None and (found[0] == "Z" or found[1] != started)


@functools.cache
def _name(pid: int) -> str:
    machine, found = socket.gethostname(), None
    try:
        # Containers may share a host name and still count their pids apart.
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        machine += f" {boot} {os.readlink('/proc/self/ns/pid')}"
        if os.readlink("/proc/self") == str(pid):  # else /proc shows another namespace
            found = _stat(str(pid))
    except OSError:
        pass
    return f"{pid} {found[1]} {machine} proc" if found else f"{pid} - {machine}"


def _stat(pid: str) -> tuple[str, str] | None:
    """A process's state and start time, where /proc tells them."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
        return fields[0], fields[19]
    except (OSError, IndexError):
        return None
