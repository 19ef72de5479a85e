"""Printing a run as it happens."""

from __future__ import annotations

import os
import sys
from typing import Any, TextIO

from enfold import (
    Event,
    EventStream,
    Paused,
    Progress,
    Reply,
    SubagentEvent,
    TextDelta,
    ToolEnd,
    ToolStart,
    Withdrawn,
)

from ._terminal import as_text, describe_call, one_line, safe

_NOTE_LIMIT = 300


class EventPrinter:
    """Prints a run as it happens: the model's text to `out`, and all else to `notes`.

    Text that has gone down a pipe cannot be withdrawn. So unless `out` is a terminal, each reply
    is written once it is complete.
    """

    def __init__(self, out: TextIO | None = None, notes: TextIO | None = None) -> None:
        self._out = out or sys.stdout
        self._notes = notes or sys.stderr
        self._live = self._out.isatty()
        self._dim = self._notes.isatty() and not os.environ.get("NO_COLOR")
        self._streamed = False  # whether any of the current reply has been shown
        self._mid_line = False

    def show(self, event: Event) -> None:
        match event:
            case TextDelta(text) if text and self._live:
                self._streamed = True
                self.write(text)
            case Reply(message):
                if not self._streamed:
                    self.write(message.text)
                self._streamed = False
                self.end_line()
            case Withdrawn() if self._streamed:
                self._streamed = False
                self.note("(that attempt was withdrawn)")
            case ToolStart(call):
                self.note(f"-> {describe_call(call)}")
            case ToolEnd(call, result):
                self.note(f"<- {call.name}{' failed' if result.is_error else ''}: {result.text}")
            case SubagentEvent(path, ToolStart(call)):
                names = " > ".join(step.partition(":")[0] for step in path)
                self.note(f"{names} -> {describe_call(call)}")
            case Progress(data):
                self.note(as_text(data))
            case Paused(interrupts):
                for interrupt in interrupts:
                    self.note(f"paused at {interrupt.id}: {as_text(interrupt.payload)}")

    def write(self, text: str) -> None:
        """Add to the answer."""
        if text:
            self._out.write(safe(text))
            self._out.flush()
            self._mid_line = not text.endswith("\n")

    def end_line(self) -> None:
        if self._mid_line:
            self.write("\n")

    def note(self, text: str) -> None:
        """Print a line that is not part of the answer."""
        self.end_line()
        line = one_line(text, _NOTE_LIMIT)
        print(f"\x1b[2m{line}\x1b[0m" if self._dim else line, file=self._notes, flush=True)


async def print_stream(
    stream: EventStream[Any], *, structured: bool, hide: tuple[type, ...] = ()
) -> None:
    """Show a run as it happens. A structured answer is printed once, as JSON."""
    printer = EventPrinter()
    hidden = (*hide, TextDelta, Reply) if structured else hide
    try:
        async with stream as events:
            async for event in events:
                if not isinstance(event, hidden):
                    printer.show(event)
        if structured and stream.result.status != "paused":
            printer.write(as_text(stream.result.output))
    finally:
        printer.end_line()
