"""A program that runs a shell, and outlives it just long enough to end all that it started.

    python _reaper.py PARENT_PID CPU_SECONDS MEMORY_BYTES [NAME=VALUE...] -- COMMAND...

It stops on SIGTERM, when the shell exits, or when its parent is gone. On Linux it adopts every
orphan below it, so `setsid`, `nohup` and daemons end too. Elsewhere it has the process group.
"""

import contextlib
import os
import resource
import signal
import sys
from typing import NoReturn

_PR_SET_CHILD_SUBREAPER = 36
_WAKERS = {signal.SIGTERM, signal.SIGCHLD, signal.SIGALRM}


def main(arguments: list[str]) -> int:
    parent, cpu_seconds, memory_bytes = map(int, arguments[:3])
    split = arguments.index("--")
    env = dict(pair.split("=", 1) for pair in arguments[3:split])
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in _WAKERS:
        signal.signal(number, lambda *_: None)  # an ignored signal may never reach `sigwait`
    signal.pthread_sigmask(signal.SIG_BLOCK, _WAKERS)
    if not (shell := os.fork()):
        _exec_shell(arguments[split + 1 :], env, cpu_seconds, memory_bytes)
    try:
        return _wait(shell, parent)
    finally:
        _end_all(shell)


def _exec_shell(command: list[str], env: dict[str, str], cpu: int, memory: int) -> NoReturn:
    try:
        os.setsid()
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        for kind, limit in ((resource.RLIMIT_CPU, cpu), (resource.RLIMIT_AS, memory)):
            if limit:
                resource.setrlimit(kind, (limit, limit))
        os.execvpe(command[0], command, env)
    except (OSError, ValueError) as error:
        print(f"{command[0]}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(127)


def _wait(shell: int, parent: int) -> int:
    signal.setitimer(signal.ITIMER_REAL, 1, 1)
    while signal.sigwait(_WAKERS) != signal.SIGTERM and os.getppid() == parent:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == shell:
                code = os.waitstatus_to_exitcode(ended[1])
                return code if code >= 0 else 128 - code
    return 128 + signal.SIGTERM


def _end_all(shell: int) -> None:
    _kill(-shell)
    with contextlib.suppress(ChildProcessError):
        if os.waitpid(shell, os.WNOHANG)[0] == 0:
            _kill(shell)  # it may not have made its group yet
    # The children of each process that dies become ours, until there are none.
    with contextlib.suppress(ChildProcessError):
        while True:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            if not any([_kill(pid) for pid in _children()]):  # noqa: C419 (every one, not the first)
                return  # what is left has changed its user, and is out of reach
            os.wait()


def _kill(pid: int) -> bool:
    try:
        os.kill(pid, signal.SIGKILL)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
