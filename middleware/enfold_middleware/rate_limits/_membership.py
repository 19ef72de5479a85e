"""What one process knows of a shared limit. It is kept when a connection closes."""

from __future__ import annotations

import os
from collections import OrderedDict

from .._clock import now


class Membership:
    def __init__(self) -> None:
        self._token = os.urandom(8).hex()
        self.members = 0
        """How many processes used the limit when the server last answered; zero before that."""
        self.clock_offset: float | None = None
        """The server's time, less ours."""
        self.down_until = 0.0
        self.ended: OrderedDict[str, tuple[str, float]] = OrderedDict()
        """Leases that the server may still count: the key of each, and when it expires there."""

    @property
    def identity(self) -> str:
        return f"{self._token}:{os.getpid()}"  # A fork copies the token.

    def give_back_later(self, lease: str, key: str, lease_time: float) -> None:
        self.ended[lease] = key, now() + lease_time
        while next(iter(self.ended.values()))[1] < now():
            self.ended.popitem(last=False)
