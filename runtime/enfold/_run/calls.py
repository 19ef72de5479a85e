"""The tool calls of the current round: which tools they may use, and what is known of each."""

from __future__ import annotations

from collections.abc import Sequence

from .._api.requests import ModelRequest
from .._api.tool import Tool
from .._journal.format import CallRecord, Saved
from .._values.state import NOTHING
from ..messages import ToolCall
from .tools import ToolsByName


class Calls:
    def __init__(self, tools: ToolsByName) -> None:
        self.tools = tools
        self.offered: Sequence[Tool] = ()  # in the last request for a model or an attempt hook
        self.withheld: tuple[str, ...] = ()  # tools that the model called, and was not offered
        self.shadowed: tuple[str, ...] = ()  # tools that a hook swapped before a pause or a crash
        self.records: dict[int, CallRecord] = NOTHING  # by the call's position in its reply

    def load(self, saved: Saved) -> None:
        self.records = dict(saved.calls)
        self.withheld, self.shadowed = saved.at.withheld, saved.at.shadowed

    def begin_round(self) -> None:
        if self.tools.latest is not None:
            self.tools = self.tools.latest()
        self.offered = self.tools.listed
        if self.withheld or self.shadowed:
            self.withheld = self.shadowed = ()

    def note_offer(self, request: ModelRequest) -> None:
        self.offered = () if request.tool_choice == "none" else request.tools

    def note_withheld(self, calls: Sequence[ToolCall]) -> None:
        """A model can name a tool that a hook has hidden, as when it sees one in the history."""
        if self.offered is not self.tools.listed:
            hidden = self.tools.keys() - {tool.name for tool in self.offered}
            self.withheld = tuple(sorted(hidden.intersection(call.name for call in calls)))

    def find_tool(self, name: str) -> Tool | None:
        """One that a hook offered for the last model call only, or one of the agent's."""
        for tool in self.offered:
            if tool.name == name:
                return tool
        return None if name in self.shadowed or name in self.withheld else self.tools.get(name)

    def swapped(self) -> tuple[str, ...]:
        """A stand-in cannot be stored, and after a resume the real tool must not run for it."""
        if self.offered is self.tools.listed:
            return ()
        own = self.tools.get
        return tuple(t.name for t in self.offered if own(t.name, t).function != t.function)

    def open_records(self) -> dict[int, CallRecord]:
        """The round's records, to write to. They include those from before a pause or a crash."""
        self.records = self.records or {}
        return self.records

    def close_records(self) -> dict[int, CallRecord]:
        records, self.records = self.records, NOTHING
        return records
