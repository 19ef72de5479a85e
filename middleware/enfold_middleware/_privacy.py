"""Deciding which content an observer may record.

Observers run inside the guards' hooks, so they see content that a guard may still remove.
"""

from __future__ import annotations

from enfold import ModelRequest, Run

_ON_INPUT = ("transform_input", "before_agent", "before_model", "lifespan")


def output_is_guarded(run: Run | None) -> bool:
    """Whether a guard, here or in an outer run, has yet to see replies and tool results."""
    while run is not None:
        for kind, hooks in run.hooks.items():
            if kind not in _ON_INPUT and any(hook.owner.guard for hook in hooks):
                return True
        run = run.parent
    return False


def input_is_guarded(run: Run | None) -> bool:
    while run is not None:
        if any(hook.owner.guard for hooks in run.hooks.values() for hook in hooks):
            return True
        run = run.parent
    return False


def may_record_request(request: ModelRequest) -> bool:
    # A side call may come from a guard that is checking content which it has not yet removed.
    if request.purpose != "reply":
        return not input_is_guarded(request.run)
    return not _may_yet_be_removed(request.run, "wrap_model_attempt", "after_agent", "wrap_agent")


def may_record_result(run: Run) -> bool:
    return not _may_yet_be_removed(run, "wrap_agent")


def _may_yet_be_removed(run: Run, *kinds: str) -> bool:
    here = any(hook.owner.guard for kind in kinds for hook in run.hooks[kind])
    return here or output_is_guarded(run.parent)


def may_record_reply(request: ModelRequest) -> bool:
    return may_record_request(request) and not output_is_guarded(request.run)
