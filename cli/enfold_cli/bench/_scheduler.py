"""Why a thread was off the CPU: because it blocked, or because the machine was busy."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from time import perf_counter_ns, thread_time_ns
from typing import NamedTuple

_UNDISTURBED = 30_000  # nanoseconds; a reading that takes longer was itself interrupted


class Reading(NamedTuple):
    """Nanoseconds and a count, all since some time in the past."""

    wall: int
    off_cpu: int
    queued: int  # ready to run, while other processes had the CPU
    sleeps: int | None  # how often the thread gave the CPU up, where the system tells

    def blocked_since(self, earlier: Reading, off_cpu: int) -> int:
        """How much of `off_cpu` was the thread's own doing."""
        # A virtual machine also loses time to its host, which is neither queueing nor sleep.
        if self.sleeps is not None and self.sleeps == earlier.sleeps:
            return 0
        return max(0, off_cpu - (self.queued - earlier.queued))


class Scheduler:
    """What the kernel has counted for the thread that makes this object."""

    def __init__(self) -> None:
        self._file: int | None = None
        with suppress(OSError):  # Only Linux has it. It stays open until the process ends.
            self._file = os.open("/proc/thread-self/schedstat", os.O_RDONLY)

    @property
    def knows_queueing(self) -> bool:
        return self._file is not None

    def read(self) -> Reading:
        for _ in range(4):
            start, queued, sleeps = perf_counter_ns(), 0, None
            if sys.platform == "linux":
                import resource

                sleeps = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
                if self._file is not None:
                    queued = int(os.pread(self._file, 100, 0).split()[1])
            cpu, wall = thread_time_ns(), perf_counter_ns()
            if wall - start < _UNDISTURBED:
                break
        return Reading(wall, wall - cpu, queued, sleeps)
