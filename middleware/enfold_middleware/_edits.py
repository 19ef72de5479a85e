"""Telling the model that a reviewer edited its call, even if the call then raised."""

from __future__ import annotations

from typing import Any

import msgspec

from enfold import Run, ToolMessage

from ._privacy import output_is_guarded


def note_edit(run: Run, args: dict[str, Any]) -> None:
    run.locals["enfold.edit", run.idempotency_key] = args


def failure_result(content: Any, run: Run) -> ToolMessage:
    """The result for a call that raised. It may be made outside the guards, unseen by them."""
    result = ToolMessage(content, is_error=True)
    if (args := run.locals.get(("enfold.edit", run.idempotency_key))) is None:
        return result
    return with_edit_notice(result, None if output_is_guarded(run) else args)


def with_edit_notice(result: ToolMessage, args: dict[str, Any] | None) -> ToolMessage:
    became = "" if args is None else f"Its arguments became {msgspec.json.encode(args).decode()}. "
    notice = (
        f"A person edited this call. {became}"
        "That replaces your request: do not make the original call. The result:"
    )
    content = result.content
    return result.replace(
        content=f"{notice}\n{content}" if isinstance(content, str) else [notice, *content]
    )
