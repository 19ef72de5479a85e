"""Reading a tool's description, and those of its arguments, from its docstring."""

from __future__ import annotations

import re
from collections.abc import Collection

_ARGUMENTS = re.compile(r"(Args|Arguments|Parameters|Params|Keyword Args):?")
_SPHINX = re.compile(r":param\s+(?:[^:]*\s)?(\w+):\s*(.*)")
_ENTRY = re.compile(r"(\w+)\s*(?:\(.*?\))?\s*(?::\s*(.*))?")


def parse(docstring: str, names: Collection[str]) -> tuple[str, dict[str, str]]:
    """Split a Google, NumPy or Sphinx docstring into its prose and its notes on `names`."""
    prose: list[str] = []
    notes: dict[str, list[str]] = {}
    note: list[str] | None = None  # the one that deeper lines continue
    style, depth = "", 0
    for line in docstring.splitlines():
        text = line.strip()
        indent = len(line) - len(line.lstrip())
        if not text:
            if not style:
                prose.append("")
        elif note is not None and indent > depth:
            note.append(text)
        elif _ARGUMENTS.fullmatch(text):
            style, note = "google", None
        elif style and set(text) == {"-"}:
            style = "numpy"
        elif match := _SPHINX.fullmatch(text):
            note, depth = notes.setdefault(match[1], [match[2]]), indent
        elif style and (match := _ENTRY.fullmatch(text)) and (indent or match[1] in names):
            first = match[2] if style == "google" else ""  # NumPy has the type there
            note, depth = notes.setdefault(match[1], [first or ""]), indent
        else:
            style, note = "", None
            if not text.startswith(":type "):
                prose.append(line)
    described = {name: " ".join(lines).strip() for name, lines in notes.items() if name in names}
    return re.sub(r"\n{3,}", "\n\n", "\n".join(prose)).strip(), described
