"""Reasoning that an open model writes into its text, ending in </think>.

Many chat templates put the opening tag at the end of the prompt, so the reply has only the closing
one. Then nothing in a stream says that it is reasoning until that tag comes.
"""

from __future__ import annotations

import msgspec

_OPEN, _CLOSE = "<think>", "</think>"
_QUOTES = "`'\"\u201c\u201d"


class ThinkTags:
    """Splits a stream's text. With `holds`, text with no opening tag waits for the closing one.

    The states are "start", "inside" the tags, "holding", "after" the closing tag, and "text".
    """

    def __init__(self, *, holds: bool) -> None:
        self.state = "start"
        self.holds = holds
        self._partial = ""  # what may be the beginning of a tag
        self._held: list[str] = []

    def feed(self, text: str) -> tuple[str, str]:
        """The reasoning and the text that are now certain."""
        text, self._partial, thought = self._partial + text, "", ""
        if self.state == "start":
            text = self._start(text)
        if self.state in ("inside", "holding"):
            thought, closed, text = text.partition(_CLOSE)
            if not closed and (at := thought.rfind("<")) >= 0 and _CLOSE.startswith(thought[at:]):
                thought, self._partial = thought[:at], thought[at:]
            if self.state == "holding":
                self._held.append(thought)
                thought = self._release() if closed else ""
            if closed:
                self.state = "after"
        if self.state == "after" and (text := text.lstrip()):
            self.state = "text"
        return thought, text

    def _start(self, text: str) -> str:
        start = text.lstrip()
        self._held.append(text[: len(text) - len(start)])
        if start.startswith(_OPEN):
            self.state, self._held = "inside", []
            return start.removeprefix(_OPEN)
        if _OPEN.startswith(start):
            self._partial = start
            return ""
        self.state = "holding" if self.holds else "text"
        return self._release() + start

    def _release(self) -> str:
        held, self._held = "".join(self._held), []
        return held

    def close(self, *, cut_off: bool) -> tuple[str, str]:
        held, self._partial = self._release() + self._partial, ""
        is_thought = self.state == "inside" or (self.state == "holding" and cut_off)
        return (held, "") if is_thought else ("", held)


def split_unopened(text: str) -> tuple[str, str]:
    """The reasoning before a lone closing tag, and the answer. A mention of the tag is no end."""
    thought, closed, answer = text.partition(_CLOSE)
    if not closed or _OPEN in thought or thought.count("```") % 2 or _is_json(text):
        return "", text
    before, after = thought[-1:], answer[:1]
    is_quoted = before and after and before in _QUOTES and after in _QUOTES
    is_in_a_sentence = before in (" ", "(") and after not in ("\n", "\r")
    return ("", text) if is_quoted or is_in_a_sentence else (thought, answer.lstrip())


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return False
    return True
