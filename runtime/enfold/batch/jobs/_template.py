"""Prompts with `{field}` gaps."""

from __future__ import annotations

import string
from collections.abc import Mapping, Sequence
from typing import Any

from ..tables import MISSING, Page, TableError, as_text, field_name, is_empty, path_of
from ._attachments import Attachment

_BRACES = "For a literal brace, write two: {{ or }}."


class Template:
    """Unlike `str.format`, it only looks up fields, keys and positions, and never attributes.

    `{name:file}` attaches the file that the field names. `attach` is a field whose file comes after
    the text, unless the text gives it a place.
    """

    def __init__(self, text: str, attach: str | None = None) -> None:
        try:
            parsed = list(string.Formatter().parse(text))
        except ValueError as error:
            raise TableError(f"The prompt cannot be read: {error}. {_BRACES}") from None
        self._pieces: list[tuple[str, str | None, bool]] = []
        for words, name, spec, conversion in parsed:
            if name is not None and (spec not in ("", "file") or conversion or not name.strip()):
                raise TableError(
                    "A gap in the prompt is a name, as in {title}, {user.name} or {photo:file}. "
                    + _BRACES
                )
            self._pieces.append((words, name and field_name(name), spec == "file"))
        if attach and not any(name == attach and is_file for _, name, is_file in self._pieces):
            self._pieces.append(("", attach, True))
        self.fields = [*dict.fromkeys(name for _, name, _ in self._pieces if name)]
        self.has_files = any(is_file for _, _, is_file in self._pieces)
        if not self.fields:
            raise TableError(
                "The prompt names no field, so every row would ask the same. Add one, as in "
                '"Summarize: {input}".'
            )

    def texts(self, columns: Mapping[str, Sequence[Any]], count: int) -> list[str]:
        """The prompts of a page, when there are no files."""
        parts: list[Sequence[str]] = []
        for words, name, _ in self._pieces:
            if words:
                parts.append([words] * count)
            if name:
                parts.append([one if type(one) is str else as_text(one) for one in columns[name]])
        return [*map("".join, zip(*parts, strict=True))]

    def parts(self, columns: Mapping[str, Sequence[Any]], row: int) -> list[str | Attachment]:
        """One row's prompt, as texts and the files between them. A cell may list several files."""
        parts: list[str | Attachment] = []
        text = ""
        for words, name, is_file in self._pieces:
            value = columns[name][row] if name else None
            text += words if is_file else words + as_text(value)
            if is_file and not is_empty(value):
                files = value if isinstance(value, list) else [value]
                parts += [text, *map(Attachment, files)]
                text = ""
        return [part for part in (*parts, text) if not is_empty(part)]


def column_of(page: Page, field: str) -> Sequence[Any] | None:
    """A field's value in each row, however each row spells its name. None if no row has it."""
    names = [name for name in page.columns if field_name(name) == field]
    if len(names) == 1:
        return page.columns[names[0]]
    if names:
        rows = zip(*(page.columns[name] for name in names), strict=True)
        return [_only(values, page, n, field) for n, values in enumerate(rows)]
    root, *steps = path_of(field)
    if steps and (outer := column_of(page, root)) is not None:
        return [_inside(value, steps) for value in outer]
    return None


def _only(values: Sequence[Any], page: Page, row: int, field: str) -> Any:
    present = [value for value in values if value is not MISSING]
    if len(present) > 1:
        raise TableError(f"{page.where(row)}: two fields are named {field!r}. Rename one.")
    return present[0] if present else MISSING


def _inside(value: Any, steps: Sequence[str]) -> Any:
    for step in steps:
        if isinstance(value, Mapping):
            found = (one for key, one in value.items() if field_name(str(key)) == step)
            value = value[step] if step in value else next(found, MISSING)
        elif isinstance(value, list | tuple) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        elif value is not None:
            return MISSING
    return value
