"""Finding the lines that match a pattern, in a process that can be stopped.

A pattern is always Python's. Ripgrep gets only what it is known to read the same way, and it
is fed text, not paths: so the results are the same without it, and it opens no file.
"""

from __future__ import annotations

import re
import shutil
import sys
import tempfile
import unicodedata
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from ._paths import Refused, printable

_LONGEST_PATTERN = 2000
_RIPGREP = ("--no-config", "--text", "--encoding=none", "--line-number", "--regexp")

_COMMON_SYNTAX = re.compile(
    r"""
    (?:\(\?i\))? \^?
    (?: (?: [^\\\[\]{}()*+?^$|\n\r]                               # a literal, or the dot
          | \\[dDsSwWt.^$*+?()\[\]{}|\\]                          # an escape
          | \[\^? (?:[^\\\[\]&~|\n\r-]|\\[t.\[\]\\^-]|-(?!-))+ \] # a plain set
          | \)
        ) (?: (?:[*+?]|\{[0-9]{1,3}(?:,[0-9]{0,3})?\}) \?? )?     # perhaps repeated
      | \((?:\?:)? | \|\^? | \\b(?!\^) | \$(?=[|]|\Z)
    )*+
    """,
    re.VERBOSE,
)
_USES_UNICODE_TABLES = re.compile(r"\\[bdDsSwW]|\(\?i\)")
_PLAIN_BYTES = bytes(set(range(128)) - set(range(0x1C, 0x20)))


class Matcher:
    def __init__(self, pattern: str, *, use_ripgrep: bool) -> None:
        if "\0" in pattern or len(pattern) > _LONGEST_PATTERN or pattern != printable(pattern):
            raise Refused(f"A pattern has up to {_LONGEST_PATTERN} characters, and no NUL.")
        self._pattern = pattern
        self._use_ripgrep = use_ripgrep

    async def matching(self, text: bytes) -> bytes:
        """Of lines in UTF-8 that each end in a newline, those that match, as "number:line"."""
        # The input is a file and not a pipe, which would break if the program exits early over a
        # bad pattern.
        with await run_sync(tempfile.TemporaryFile) as source:
            await run_sync(source.write, text)
            for command in await run_sync(self._commands, text):
                await run_sync(source.seek, 0)
                ended = await anyio.run_process(command, stdin=source, check=False)
                if ended.returncode in (0, 1) and not ended.stderr:
                    return ended.stdout
        problem = ended.stderr.decode(errors="replace").strip()[-300:]
        raise Refused(f"The pattern cannot be used: {problem}. Use Python's regular expressions.")

    def _commands(self, text: bytes) -> list[list[str | bytes]]:
        pattern = self._pattern
        argument = pattern.encode()  # as the text is, whatever the locale
        script = str(Path(__file__).with_name("_grep.py"))
        python: list[str | bytes] = [sys.executable, "-I", "-S", script, argument]
        ripgrep = shutil.which("rg") if self._use_ripgrep else None
        if ripgrep is None or not _COMMON_SYNTAX.fullmatch(pattern) or not _compiles(pattern):
            return [python]
        # The search programs and Python disagree on the case of a few non-ASCII letters.
        if "(?i)" in pattern and not pattern.isascii():
            return [python]
        if _USES_UNICODE_TABLES.search(pattern) and _has_disputed(text):
            return [python]
        return [[ripgrep, *_RIPGREP, argument, "-"], python]


def _compiles(pattern: str) -> bool:
    try:
        re.compile(pattern)
    except (re.error, RecursionError):
        return False
    return True


def _has_disputed(text: bytes) -> bool:
    """Whether the two may differ on a character being a word's, a space, or another's case."""
    return any(
        character in "İı"
        or "Ⓐ" <= character <= "ⓩ"
        or "\U0001f130" <= character <= "\U0001f189"
        or unicodedata.category(character) in ("Mn", "Mc", "Me", "No", "Pc", "Cc", "Cf", "Cn")
        for character in set(text.translate(None, _PLAIN_BYTES).decode())
    )
