"""The timer of a pause: mail that resumes the thread when the first of its questions expires.

The pause's commit adds it, and the next entry that moves the thread on drops it.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .._api.run import AgentSettings
from .._journal.local import timer_keepers
from .._journal.mail import A_DAY, EXPIRY, Body, encode
from .._values.ids import sha256_hex
from ..events import Interrupt
from ..stores._mail import MailRow

if TYPE_CHECKING:
    from .turn import Turn


def timer_for(turn: Turn, questions: Sequence[Interrupt]) -> MailRow | None:
    # One that has just expired and is open again had no hook to read that. A timer would only
    # repeat this turn, at once and for ever.
    fresh = (one for one in questions if one.id not in turn.expired)
    deadlines = [one.expires_at for one in fresh if one.expires_at is not None]
    plan = turn.plan.everyone[0]  # Mail is for the first agent, whoever has the run.
    agent, journal, spec = plan.agent, turn.journal, turn.spec
    if not deadlines or agent is None or journal is None or spec.expired is not None:
        return None
    body = Body(caller=spec.caller, expires=True, context=spec.context is not None)
    body.middleware = (*plan.controls, *(m.name for m in spec.middleware if not m.control))
    body.signature = signature_of(agent)
    row = MailRow(EXPIRY + os.urandom(16).hex(), journal.lease.thread_id, agent.name, encode(body))
    row.due, row.passes_pause, row.keep = math.ceil(min(deadlines) * 1000) / 1000, True, A_DAY
    for keeper in timer_keepers(journal.store):
        keeper.keep_timer(row, turn)
    return row


def signature_of(agent: AgentSettings) -> str:
    """Mail goes by the agent's name. This tells apart agents that were not given one."""
    if agent.name != "agent":
        return ""
    tools = sorted(tool.name for tool in agent.tools)
    marks = [agent.system_prompt, tools, getattr(agent.output_type, "__name__", None)]
    return sha256_hex(repr(marks).encode())[:16]
