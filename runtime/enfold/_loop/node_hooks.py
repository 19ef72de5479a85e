"""The hooks that take a value and return one: node hooks, and `transform_input`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from .._api.middleware import Hook
from .._run.spec import RunSpec
from .._run.turn import Turn
from .._run.view import RunView
from .._support.concurrency import reraise, unwrap
from .._support.pause import Pause
from .._values.input import to_messages
from ..errors import MiddlewareError, StateError
from ..messages import Message


class UpdateError(MiddlewareError, StateError):
    """A node hook returned an update that was refused."""


async def run_node_hooks(run: RunView, hooks: Mapping[str, Hook]) -> None:
    """Run the node hooks of a phase. A jump skips those that are left, except for guards."""
    __tracebackhide__ = True
    turn = run.turn
    cursor, conversation = turn.cursor, turn.conversation
    remaining = iter(hooks.items())
    if cursor.hook in hooks:  # take up the phase at the hook that paused
        remaining = iter([*hooks.items()][[*hooks].index(cursor.hook) :])
    for cursor.hook, hook in remaining:
        if cursor.jump is not None and not hook.owner.guard:
            continue
        state, before = conversation.state, turn.snapshot()
        try:
            changes = hook.function(state, run)
            if changes is not None and type(changes) is not dict and inspect.isawaitable(changes):
                changes = await changes
        except (Pause, BaseExceptionGroup) as raised:
            if isinstance(error := unwrap(raised), Pause):
                turn.restore(before)
                check_no_guard_is_left(turn, [later for _, later in remaining])
            reraise(error)
        if changes is not None and changes is not state and changes is not conversation.state:
            _apply(turn, hook, changes)
    cursor.hook = ""


def _apply(turn: Turn, hook: Hook, changes: Any) -> None:
    if not isinstance(changes, Mapping):
        raise MiddlewareError(
            f"{hook} returned {type(changes).__name__}. Return None or a dict of state keys; "
            'the key "append" adds messages.'
        )
    try:
        turn.update(changes, by_guard=hook.owner.guard)
    except StateError as error:
        raise UpdateError(f"{hook}: {error}") from None


def check_no_guard_is_left(turn: Turn, later: Sequence[Hook]) -> None:
    """A pause stores the history, so it must not come before a guard has seen it."""
    ahead = {"start": ("before_agent", "before_model"), "before_agent": ("before_model",)}
    kinds = ahead.get(turn.cursor.phase, ())
    hooks = [*later, *(hook for kind in kinds for hook in turn.plan.hooks[kind])]
    if guard := next((hook for hook in hooks if hook.owner.guard), None):
        raise MiddlewareError(
            f"A hook paused the run before the guard {guard} had run, which would store what the "
            "guard removes. Reorder the middleware so that the guard runs first."
        )


async def screened(run: RunView, spec: RunSpec) -> list[Message]:
    """New input, after those `transform_input` hooks that it has not passed on its way here."""
    messages, passed = [*spec.messages], spec.screened
    run.may_pause = False  # a pause would store the input before these hooks have screened it
    for number, hook in enumerate(run.turn.plan.transform_input):
        # A guard must still see what an earlier hook has just changed.
        is_new = passed and hook.owner.guard and messages != [*spec.messages]
        if passed and not is_new and screening_label(run, number, hook) in passed:
            continue
        changed = hook.function(messages, run)
        if inspect.isawaitable(changed):
            changed = await changed
        if changed is not None:
            messages = to_messages(changed)
    run.may_pause = True
    return messages


def screening_label(run: RunView, number: int, hook: Hook) -> str:
    """Mail may wait while its thread changes hands, and specialists' hooks may be named alike."""
    agents, carried = run.turn.cursor.agents, run.turn.plan.carried
    is_own = agents and agents[-1] and not any(hook.owner is one for one in carried)
    return f"{agents[-1]}/{number}:{hook.label}" if is_own else f"{number}:{hook.label}"
