"""Settings that depend on whether the model thinks: its choice of tool, and its room to write."""

from __future__ import annotations

from typing import Any

from .._profiles import Traits
from .wire import Json


def allowed_choice(choice: str | None, traits: Traits, settings: Json) -> str | None:
    """The `tool_choice`, or None where the model would refuse to be made to call a tool."""
    if choice in (None, "auto", "none") or traits.forced_tool_choice == "always":
        return choice
    if traits.forced_tool_choice == "never" or _thinks(settings, traits.thinks_by_default):
        return None
    return choice


def _thinks(settings: Json, by_default: bool) -> bool:
    """Each provider has a switch of its own. Claude's adaptive thinking does not count."""
    if (kind := _field(settings, "thinking", "type")) in ("enabled", "disabled"):
        return bool(kind == "enabled")
    for switch in (
        settings.get("enable_thinking"),
        _field(settings, "chat_template_kwargs", "enable_thinking"),
        _field(settings, "reasoning", "enabled"),
        _field(settings, "reasoning", "max_tokens"),
    ):
        if switch is not None:
            return bool(switch)
    effort = settings.get("reasoning_effort") or _field(settings, "reasoning", "effort")
    return by_default if effort is None else effort != "none"


def has_budget(settings: Json) -> bool:
    return bool(_field(settings, "thinking", "type") == "enabled")


def default_max_tokens(traits: Traits, settings: Json) -> int | None:
    """Room for an answer on top of any thinking budget, as far as the model allows."""
    budget = _field(settings, "thinking", "budget_tokens") or 0
    if traits.max_tokens is None and not budget:
        return None
    wanted: int = (traits.max_tokens or 4096) + budget
    most = traits.most_max_tokens
    return wanted if most is None or most <= budget else min(wanted, most)


def _field(settings: Json, name: str, key: str) -> Any:
    value = settings.get(name)
    return value.get(key) if isinstance(value, dict) else None
