"""Reading what a person types, and putting a paused run's questions to them."""

from __future__ import annotations

import contextlib
import json
import sys
from typing import Any

import msgspec

from enfold import Interrupt

from ._terminal import as_text, one_line, tell

_CHOICES = {"approve": "yes", "reject": "no", "edit": "edit", "respond": "respond"}


def read_line(prompt: str, draft: str = "") -> str:
    """One line of stdin. In a terminal it can be edited, starting from `draft`."""
    if not sys.stdin.isatty():
        return input()
    if not sys.stdout.isatty():
        print(prompt, end="", file=sys.stderr, flush=True)
        return input()
    if sys.platform != "win32":
        with contextlib.suppress(ImportError):  # Python can be built without it
            import readline

            readline.set_startup_hook(lambda: readline.insert_text(draft))
    return input(prompt)


def answer_to(interrupt: Interrupt) -> Any:
    """Show the question in full, and read an answer."""
    if sys.platform != "win32" and sys.stdin.isatty():
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)  # what was typed earlier answers nothing
    if interrupt.error:
        tell(f"That answer was turned down: {one_line(interrupt.error)}")
    payload, schema = interrupt.payload, interrupt.schema or {}
    match payload:
        case {"type": "approval", "tool": str(), "args": dict(), "allowed_decisions": [*allowed]}:
            return _decision(payload, {k: v for k, v in _CHOICES.items() if k in allowed})
    tell(as_text(payload))
    if schema.get("type") == "boolean":
        return _choose({"yes": "yes", "no": "no"})[0] == "yes"
    if schema.get("type") == "string":
        return read_line("answer> ")
    tell(f"Answer as JSON that fits {as_text(schema)}" if schema else "Answer in text or JSON.")
    line = read_line("answer> ")
    try:
        return msgspec.json.decode(line)
    except ValueError:
        return line


def _decision(question: dict[str, Any], choices: dict[str, str]) -> dict[str, Any]:
    tell(one_line(str(question.get("description", "Approval needed"))))
    tell(f"  {one_line(question['tool'])} {one_line(as_text(question['args']))}")
    if "risk" in question:
        tell(f"  risk: {one_line(str(question['risk']))}. {one_line(str(question.get('reason')))}")
    while True:
        kind, text = _choose(choices, take_text=("reject", "edit", "respond"))
        if kind == "approve":
            return {"type": kind}
        if kind == "reject":
            return {"type": kind, "message": text}
        if kind == "respond":
            return {"type": kind, "message": text or read_line("the tool's result> ")}
        text = text or read_line("arguments> ", json.dumps(question["args"]))
        try:
            return {"type": kind, "args": msgspec.json.decode(text, type=dict)}
        except ValueError as error:
            tell(f"The arguments must be a JSON object: {error}")


def _choose(choices: dict[str, str], take_text: tuple[str, ...] = ()) -> tuple[str, str]:
    """The key of the word that was typed, and the text after it. There is no default."""
    menu = ", ".join(f"[{word[0]}]{word[1:]}" for word in choices.values())
    while True:
        typed, _, text = read_line(f"{menu}> ").strip().partition(" ")
        for key, word in choices.items():
            # "yes but only half" is not a yes.
            if typed.lower() in (key, word, word[0]) and (key in take_text or not text):
                return key, text.strip()
        tell(f"Type one of: {', '.join(choices.values())}.")
