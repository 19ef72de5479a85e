"""The signal that unwinds a run which must wait for an answer."""

from __future__ import annotations

from collections.abc import Sequence

from ..errors import ResumeError
from ..events import Interrupt


class Pause(BaseException):
    """Like a cancellation, it is not an `Exception`.

    With a `refusal`, these questions were answered by a resume that cannot use the answers. The
    run stores them as open again, and then raises that error.
    """

    def __init__(self, interrupts: Sequence[Interrupt], refusal: ResumeError | None = None) -> None:
        self.interrupts = tuple(interrupts)
        self.refusal = refusal
