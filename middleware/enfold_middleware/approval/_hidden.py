"""Values that a guard has put back into a call, and that must stay out of the store."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from enfold import Redactor, Run


def hidden_values(run: Run) -> dict[str, str]:
    """The values that the guards around this tool call hide, by their placeholders."""
    found: dict[str, str] = {}
    for hook in run.hooks["wrap_tool_call"]:
        if (redactor := hook.owner.redactor) is not None:
            found.update(redactor.values(run))
    return found


def concealed(data: Any, hidden: Mapping[str, str]) -> Any:
    return Redactor.swap(data, {value: placeholder for placeholder, value in hidden.items()})
