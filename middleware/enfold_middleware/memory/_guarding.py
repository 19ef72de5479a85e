"""A note is input to later threads, so it passes the run's input guards before it is stored.

A guard with a `redactor` gives tools values that the store must not have, under placeholders that
no other thread knows. So it seals the note, and hides the values anew when the note is read.
"""

from __future__ import annotations

import inspect
from typing import Any

from enfold import EnfoldError, Message, Redactor, Run, UserMessage

from ._notes import Note


async def screened(text: str, run: Run, *, reversible: bool = False) -> str:
    """The text after those input guards that remove values for good, or after the others."""
    messages: list[Message] = [UserMessage(text)]
    for hook in run.hooks["transform_input"]:
        if hook.owner.guard and (hook.owner.redactor is not None) == reversible:
            changed = hook.function(messages, run)
            changed = await changed if inspect.isawaitable(changed) else changed
            messages = messages if changed is None else [*changed]
    return "\n".join(one.text for one in messages if one.role == "user")


async def hidden(text: str, run: Run) -> str:
    """The text with this thread's placeholders."""
    for redactor in _redactors(run):
        text = await redactor.store_question(text, run)
    return await screened(text, run, reversible=True)


async def sealed(text: str, run: Run) -> tuple[str, Any]:
    """The `text` and the `sealed` of a note."""
    if (shown := await hidden(text, run)) == text:
        return text, None
    secret: Any = text
    for redactor in _redactors(run):
        secret = await redactor.store_answer(secret, run)
        for placeholder in redactor.values(run):
            shown = shown.replace(placeholder, "[hidden]")
    return shown, secret


def opened(note: Note, run: Run) -> str:
    """The whole text, or what is left of it if this run lacks the guard or its key."""
    text = note.sealed
    try:
        for redactor in reversed(_redactors(run) if text is not None else []):
            text = redactor.read_answer(text, run)
    except EnfoldError:
        return note.text
    return text if isinstance(text, str) else note.text


def _redactors(run: Run) -> list[Redactor]:
    owners = [hook.owner for hook in run.hooks["wrap_tool_call"]]
    return [one.redactor for one in owners if one.redactor is not None]
