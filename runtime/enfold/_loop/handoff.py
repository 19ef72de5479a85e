"""A jump to another agent, which goes on with the run under its own plan."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Sequence

from .._run.plan import SPECIALIST, Plan
from .._run.turn import Turn
from .._run.view import RunView
from .._values.input import to_messages
from ..errors import ResumeError, StateError, StepLimitError
from ..messages import Message

logger = logging.getLogger("enfold.handoffs")


class Handoff(Exception):
    """Leaves the loop, with the jump still pending. `name` is empty for the first agent."""

    def __init__(self, turn: Turn, name: str) -> None:
        plans = turn.plan.everyone
        names = [plan.agent.name for plan in plans if plan.agent is not None]
        if turn.plan.team is None or name not in names:
            raise StateError(
                f"Cannot jump to the agent {name!r}. The agents are: {', '.join(names)}. To add "
                "one, list it in Handoffs."
            )
        self.name = "" if name == names[0] else name


async def hand_over(run: RunView, name: str) -> None:
    """If this fails, the agent that had the run keeps it."""
    turn, old = run.turn, run.turn.plan
    assert old.team is not None and old.agent is not None
    if len(turn.cursor.agents) > old.agent.max_steps:
        raise StepLimitError(f"The run has been handed on {old.agent.max_steps} times.")
    before, agents = turn.snapshot(), turn.cursor.agents
    turn.give_to((*(agents or ("",)), name))
    try:
        history = await _past_new_guards(run, old)
    except BaseException:
        turn.restore(before)
        turn.give_to(agents)
        raise
    if history != turn.conversation.messages:
        turn.conversation.replace_history(history)
    turn.update({SPECIALIST: name or None})
    turn.cursor.phase, turn.cursor.jump, turn.cursor.corrections = "before_agent", None, 0


async def _past_new_guards(run: RunView, old: Plan) -> Sequence[Message]:
    """To the agent that takes over, the whole history is input."""
    known = {id(hook.owner) for hook in old.transform_input}
    messages = [*run.turn.conversation.messages]
    run.may_pause = False  # A pause would store the hand-off before the guards have passed it.
    for hook in run.turn.plan.transform_input:
        if hook.owner.guard and id(hook.owner) not in known:
            changed = hook.function([*messages], run)
            changed = await changed if inspect.isawaitable(changed) else changed
            messages = messages if changed is None else to_messages(changed)
    run.may_pause = True
    return messages


def begin_with_holder(turn: Turn) -> None:
    """A new turn is for the specialist who has the thread, or else for the first agent."""
    assert turn.plan.team is not None
    name = turn.conversation.values[SPECIALIST] or ""
    if name not in turn.plan.team.plans:
        logger.warning("The specialist %r is gone, so the first agent takes its thread.", name)
        turn.update({SPECIALIST: None})
        name = ""
    turn.give_to((name,) if name else ())


def check_holder(turn: Turn) -> None:
    """Another agent must not run the open calls, which it might do without their controls."""
    team, name = turn.plan.team, turn.cursor.agents[-1]
    if name and (team is None or name not in team.plans):
        raise ResumeError(
            f"The run was with the specialist {name!r}, which this agent no longer has. Nothing "
            "was changed. Put it back, or give the run up: send a new message with "
            "discard_pause=True."
        )
