"""`ls`, `read_file`, `write_file` and `edit_file`, and moving large tool results to files."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection, Mapping
from typing import Annotated

from msgspec import Meta

from enfold import (
    ContextOverflowError,
    Middleware,
    ModelFlow,
    ModelRequest,
    Run,
    State,
    Tool,
    ToolMessage,
    Update,
)
from enfold.tokens import Shortener

from .._instructions import with_instructions
from .._options import check_count, check_numbers
from .._tool_names import names_of
from ._deadline import Deadline, OutOfTime
from ._eviction import Evictor
from ._paths import Refused, capped, printable
from ._root import Root
from ._storage import FilesState, InState, OnDisk
from ._text import decoded, encoded, page, replaced

_CHANGING = threading.Lock()  # two runs that edit one file must not undo each other's edits


class Filesystem(Middleware):
    """Give the model files: those under `root_path`, or else those in the state key "files".

    `tools` names the tools to offer. Another tool's result of over
    `tool_token_limit_before_evict` tokens is moved to a file that only its thread has, and the
    model sees its two ends. So are results that together are too large for the model.
    """

    def __init__(
        self,
        root_path: str | os.PathLike[str] | None = None,
        *,
        tools: Collection[str] = ("ls", "read_file", "write_file", "edit_file"),
        tool_token_limit_before_evict: int | None = 20_000,
        max_file_size_mb: float = 10,
        max_output_chars: int = 20_000,
        timeout: float = 30,
        system_prompt: str | None = None,
        custom_tool_descriptions: Mapping[str, str] | None = None,
    ) -> None:
        check_numbers(max_file_size_mb=max_file_size_mb, timeout=timeout, none=False)
        check_count("max_output_chars", max_output_chars, 1)
        if tool_token_limit_before_evict is not None:
            check_count("tool_token_limit_before_evict", tool_token_limit_before_evict, 1)
        self._storage = (
            InState() if root_path is None else OnDisk(Root(root_path, max_file_size_mb))
        )
        self._max_bytes = int(max_file_size_mb * 2**20)
        self.state_schema = FilesState if root_path is None else None
        self.tool_token_limit_before_evict = tool_token_limit_before_evict
        limit = tool_token_limit_before_evict
        self._evictor = None if limit is None else Evictor(self._storage, limit, self._max_bytes)
        self.max_output_chars = max_output_chars
        self.timeout = timeout
        self.system_prompt = system_prompt
        known = {
            "ls": Tool(self._ls, idempotent=True),
            "read_file": Tool(self._read, idempotent=True),
            "write_file": Tool(self._write, run_alone=True),
            "edit_file": Tool(self._edit, run_alone=True),
        }
        tools, described = names_of(tools), custom_tool_descriptions or {}
        if unknown := {*tools, *described} - known.keys():
            raise ValueError(f"No file tool is named {sorted(unknown)}. Choose from {[*known]}.")
        if tool_token_limit_before_evict is not None and "read_file" not in tools:
            raise ValueError(
                "Without read_file, the model cannot read a result that was moved to a file. "
                "Add it, or pass tool_token_limit_before_evict=None."
            )
        self.tools = [known[n].replace(name=n, description=described.get(n)) for n in tools]

    def uses(self, hook: str) -> bool:
        return self._evictor is not None or (hook != "before_model" and bool(self.system_prompt))

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        if self.system_prompt:
            request = with_instructions(request, self.system_prompt)
        shorter = None
        while True:
            try:
                yield request
                return
            except ContextOverflowError as error:
                if self._evictor is None:
                    raise
                shorter = shorter or Shortener(request, self._evictor.after_overflow(request.run))
                request = shorter(error)

    # Results are moved here and not in `wrap_tool_call`, so that every guard has checked a result
    # before it is written to a file.
    def before_model(self, state: State, run: Run) -> Update:
        assert self._evictor is not None
        moved = self._evictor.of_newest(run, messages := state["messages"])
        return {"messages": [moved.get(n, m) for n, m in enumerate(messages)]} if moved else None

    async def _ls(self, run: Run, path: str = "/") -> str | ToolMessage:
        """List the files and folders in a folder.

        Args:
            path: The folder. "/" is the root.
        """
        deadline, notes = Deadline(run, self.timeout), []
        names: set[str] = set()
        entries = self._storage.entries(run, path, deadline.tick)
        try:
            await deadline.in_thread(lambda: names.update(entries))
        except Refused as error:
            return _failed(error)
        except OutOfTime:
            notes.append(f"[Partial: the listing was stopped after {self.timeout:g} s.]")
        text = capped(sorted(names), self.max_output_chars, "Search by name instead.")
        return "\n".join(filter(None, [text, *notes])) or "[The folder is empty.]"

    def _read(
        self,
        run: Run,
        file_path: str,
        offset: Annotated[int, Meta(ge=0)] = 0,
        limit: Annotated[int, Meta(ge=1)] = 500,
        column: Annotated[int, Meta(ge=0)] = 0,
    ) -> str | ToolMessage:
        """Read a text file. Each line is shown after its number and a tab.

        Args:
            file_path: The file, from the root.
            offset: How many lines to skip.
            limit: How many lines to show at most.
            column: How many characters of the first line to skip, if it is very long.
        """
        try:
            text, note = decoded(self._storage.read(run, file_path), file_path)
            return note + page(text, offset, limit, column, self.max_output_chars)
        except Refused as error:
            return _failed(error)

    def _write(self, run: Run, file_path: str, content: str) -> str | ToolMessage:
        """Create a file, with its folders, or replace all that it holds.

        Args:
            file_path: The file, from the root.
            content: All of its text.
        """
        try:
            data = encoded(content, self._max_bytes)
            with _CHANGING:
                self._storage.write(run, file_path, data)
        except Refused as error:
            return _failed(error)
        return f"Wrote {len(data):,} bytes to {file_path}."

    def _edit(
        self, run: Run, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> str | ToolMessage:
        """Replace a piece of text in a file.

        Args:
            file_path: The file, from the root.
            old_string: The exact text to replace, without line numbers. It must occur once.
            new_string: What to put in its place.
            replace_all: Replace it wherever it occurs.
        """
        try:
            with _CHANGING:
                text, note = decoded(self._storage.read(run, file_path), file_path)
                if note:
                    raise Refused(f"{file_path!r} is not UTF-8, so an edit would damage it.")
                text, count = replaced(text, old_string, new_string, replace_all, self._max_bytes)
                self._storage.write(run, file_path, encoded(text, self._max_bytes))
        except Refused as error:
            return _failed(error)
        return f"Replaced {count} occurrence(s) in {file_path}."


def _failed(error: Refused) -> ToolMessage:
    return ToolMessage(printable(str(error)), is_error=True)
