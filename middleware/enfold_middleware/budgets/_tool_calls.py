"""A limit on tool calls."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, TypedDict

from enfold import (
    AssistantMessage,
    Run,
    State,
    Tool,
    ToolCall,
    ToolFlow,
    ToolMessage,
    ToolRequest,
    Update,
)

from .._lineage import owning_run
from .._options import check_count, one_of
from .._tool_names import Named, name_of, refuse_unknown
from ._ledger import Limit, call_limits, can_end_with_notice, notice


class _Round(TypedDict):
    """A run's latest round. It is stored, so that a call that pauses is not counted again."""

    step: int
    admitted: dict[str, bool]  # by the call's id
    problem: str
    refusals: int  # how many of the run's rounds had a call refused


_NO_ROUND = _Round(step=0, admitted={}, problem="", refusals=0)


class ToolCallLimit(Limit):
    """Cap the calls to one tool, or to all, in a run and in its thread, with child runs.

    The calls of a reply are admitted in order. With `exit_behavior="continue"` the others get an
    error result and the run goes on, until that has happened in `max_refusals` rounds. With "end"
    or "error" no call of that reply runs, and the run ends with a notice or `LimitError`.
    """

    def __init__(
        self,
        *,
        tool_name: Named | None = None,
        run_limit: int | None = None,
        thread_limit: int | None = None,
        exit_behavior: Literal["continue", "end", "error"] = "continue",
        max_refusals: int = 5,
        check_names: bool = True,
    ) -> None:
        one_of("exit_behavior", exit_behavior, "continue", "end", "error")
        check_count("max_refusals", max_refusals, 1)
        self._limits = call_limits(run_limit, thread_limit)
        self.tool_name = None if tool_name is None or tool_name == "*" else name_of(tool_name)
        self.exit_behavior = exit_behavior
        self._max_refusals = max_refusals if exit_behavior == "continue" else 1
        self._check_names = check_names
        self._key = "used_tool_calls" + (f":{self.tool_name}" if self.tool_name else "")
        what = f"call(s) to {self.tool_name}" if self.tool_name else "tool call(s)"
        self._problems = {p: f"this {p} is limited to {n} {what}" for p, n in self._limits.items()}

    def check_tools(self, tools: Mapping[str, Tool]) -> None:
        if self._check_names and self.tool_name:
            refuse_unknown(self.name, [self.tool_name], tools)

    def before_model(self, state: State, run: Run) -> Update:
        notes = self._ledger(run).notes
        if not notes:
            return None
        # The round is over, with its subagents. The state must not grow with each of them.
        latest: _Round = notes.pop(run.id, _NO_ROUND)
        if owning_run(self, run) is run:
            notes.clear()
        if latest["refusals"]:
            notes[run.id] = latest
        if latest["refusals"] < self._max_refusals:
            return None
        if self.exit_behavior == "error" or not can_end_with_notice(run):
            raise self._error(latest["problem"])
        return {"append": [notice(latest["problem"])], "jump_to": "end"}

    async def wrap_tool_call(self, request: ToolRequest) -> ToolFlow:
        run, call = request.run, request.tool_call
        if run.agent is None:  # a wrapped function, which no model asked for
            yield request
            return
        # The first call to arrive decides for all calls of its reply, so the outcome does not
        # depend on which task runs first.
        step = run.step
        is_first = run.locals.get((self, "step")) != step
        run.locals[self, "step"] = step
        latest = self._admit(run, step, [*_open_calls(run), call] if is_first else [call])
        stopping = latest["refusals"] and self.exit_behavior != "continue"
        if latest["admitted"].get(call.id, True) and not stopping:
            yield request
        else:
            text = f"{call.name} was not run, because {latest['problem']}. Do not call it again."
            yield ToolMessage(text, is_error=True)

    def _admit(self, run: Run, step: int, calls: list[ToolCall]) -> _Round:
        ledger = self._ledger(run)
        latest: _Round = ledger.notes.get(run.id, _NO_ROUND)
        known = latest["admitted"] if latest["step"] == step else {}
        new = {c.id: 0 for c in calls if c.id not in known and self.tool_name in (None, c.name)}
        if not new:
            return latest | {"admitted": known}
        room, per = min(
            [(top - ledger.used[per].get("calls", 0), per) for per, top in self._limits.items()]
        )
        if room < 0 or (len(new) > room and self.exit_behavior != "continue"):
            room = 0
        admitted = known | {id: n < room for n, id in enumerate(new)}
        refusals = latest["refusals"] + (len(new) > room and all(known.values()))
        problem = self._problems[per]
        latest = {"step": step, "admitted": admitted, "problem": problem, "refusals": refusals}
        ledger.notes[run.id] = latest
        ledger.add({"calls": min(room, len(new))}, owning_run(self, run))
        return latest


def _open_calls(run: Run) -> list[ToolCall]:
    # The call that gives a structured answer passes no tool hook, so it does not count.
    answer = "final_answer" if run.agent and run.agent.output_type is not None else None
    answered = set()
    for message in reversed(run.state["messages"]):
        if isinstance(message, AssistantMessage):
            return [c for c in message.tool_calls if c.id not in answered and c.name != answer]
        if isinstance(message, ToolMessage):
            answered.add(message.tool_call_id)
    return []
