"""What a provider's stop reason means."""

from __future__ import annotations

from ...errors import BadReplyError, ContextOverflowError, RefusalError, ServerError
from ...messages import FinishReason
from .._profiles import Traits, wordings


def usual_reason(reason: str | None, traits: Traits) -> str:
    """A stop reason in lower case, or what the model's profile says that it stands for."""
    reason = (reason or "").lower()
    own = (usual for known, usual in traits.stop_reasons.items() if known.lower() == reason)
    return next(own, reason)


def is_normal(reason: str) -> bool:
    return wordings.NORMAL_STOP.fullmatch(reason) is not None


def is_cut_off(reason: str) -> bool:
    """Whether the reply ran out of room."""
    return bool(wordings.CUT_OFF.search(reason) or wordings.WINDOW_FULL.search(reason))


def is_known_failure(reason: str) -> bool:
    return is_cut_off(reason) or any(
        words.search(reason) for words in (wordings.REFUSED, wordings.ABNORMAL)
    )


def finish_reason(reason: str, has_text: bool, has_calls: bool) -> FinishReason:
    """How a reply ended. A reason that leaves it unusable is raised as its error."""
    if is_normal(reason):
        return "tool_calls" if has_calls else "stop"
    if reason in wordings.PAUSED:
        return "paused"
    if wordings.WINDOW_FULL.search(reason) and not (has_text or has_calls):
        raise ContextOverflowError("The context window has no room left for a reply.")
    if is_cut_off(reason):
        return "length"
    if wordings.SERVER_GAVE_UP.search(reason):
        raise ServerError(f"The provider gave up during the reply ({reason}).")
    if wordings.REFUSED.search(reason):
        raise RefusalError(f"The provider declined to answer ({reason}).")
    if wordings.ABNORMAL.search(reason):
        raise BadReplyError(f"The generation ended abnormally ({reason}).")
    raise BadReplyError(
        f"The reply ended for an unknown reason ({reason}), so it may not be whole. If that is "
        f'this server\'s normal end, add Profile(stop_reasons={{"{reason}": "stop"}}).'
    )
