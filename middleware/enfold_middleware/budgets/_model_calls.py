"""Limits on requests to models, and how a run stops at one."""

from __future__ import annotations

from datetime import datetime
from typing import Literal

from enfold import ModelFlow, ModelRequest, Run, State, ToolFlow, ToolMessage, ToolRequest, Update

from .._lineage import owning_run
from .._options import one_of
from ._ledger import Ledger, Limit, LimitError, call_limits, can_end_with_notice, notice


class ModelLimitError(LimitError):
    """A request was not sent. The hooks further out turn this into a notice where they can."""

    problem = ""
    owner_id = 0


def must_go_on(request: ModelRequest) -> bool:
    """Whether it is a hook's side call, such as a guard's check of the last reply."""
    return request.purpose != "reply" and bool(request.run.agent) and not request.run.tool_call


class ModelLimit(Limit):
    """A subclass says what is used up, and calls `_refuse` from its `wrap_model_attempt`."""

    exit_behavior: Literal["end", "error"]

    def _exhausted(self, ledger: Ledger) -> str | None:
        raise NotImplementedError

    def before_model(self, state: State, run: Run) -> Update:
        if (problem := self._exhausted(self._ledger(run))) and self._ends_with_notice(run):
            return {"append": [notice(problem)], "jump_to": "end"}
        # With exit_behavior="error", the attempt hook raises, after the count has been stored.
        return None

    async def wrap_model_call(self, request: ModelRequest) -> ModelFlow:
        run = request.run
        # Count the calls in progress, since `Hedge` makes several at once.
        calls = run.locals.setdefault((self, "calls"), [])
        calls.append(None)
        try:
            yield request
        except ModelLimitError as refusal:
            # If another call is still in progress, raise, so that the notice does not replace that
            # call's reply.
            mine = refusal.owner_id == id(self) and len(calls) == 1
            if not mine or refusal.__cause__ or not self._ends_with_notice(run):
                raise
            run.update(jump_to="end")
            yield notice(refusal.problem)
        finally:
            calls.pop()

    async def wrap_tool_call(self, request: ToolRequest) -> ToolFlow:
        try:
            yield request
        except ModelLimitError as refusal:
            if refusal.owner_id != id(self) or request.run.agent is None:
                raise
            yield ToolMessage(f"The tool was stopped, because {refusal.problem}.", is_error=True)

    def _ends_with_notice(self, run: Run) -> bool:
        # A subagent always ends with a notice, so that the root run can store its usage before it
        # stops.
        is_child = owning_run(self, run) is not run
        return (self.exit_behavior == "end" or is_child) and can_end_with_notice(run)

    def _refuse(
        self, request: ModelRequest, problem: str | None, resets_at: datetime | None = None
    ) -> None:
        run = request.run
        if problem is None or must_go_on(request):
            return
        refusal = ModelLimitError(str(self._error(problem)), limit=self.name, resets_at=resets_at)
        refusal.problem, refusal.owner_id = problem, id(self)
        # A retry that is refused must not hide the failure that led to it.
        step, failure = run.locals.get((self, "failure"), (None, None))
        raise refusal from (failure if step == run.step else None)

    def _note_failure(self, request: ModelRequest, failure: Exception) -> None:
        if request.purpose == "reply":
            request.run.locals[self, "failure"] = request.run.step, failure


class ModelCallLimit(ModelLimit):
    """Cap the requests to models, in a run and in its thread.

    Every request counts: retries, fallbacks, side calls and those of child runs. At the limit
    the run ends with a notice, or with `LimitError` if `exit_behavior` is "error".
    """

    _key = "used_model_calls"

    def __init__(
        self,
        *,
        run_limit: int | None = None,
        thread_limit: int | None = None,
        exit_behavior: Literal["end", "error"] = "end",
    ) -> None:
        one_of("exit_behavior", exit_behavior, "end", "error")
        self._limits = call_limits(run_limit, thread_limit)
        self.exit_behavior = exit_behavior

    async def wrap_model_attempt(self, request: ModelRequest) -> ModelFlow:
        ledger = self._ledger(request.run)
        self._refuse(request, self._exhausted(ledger))
        ledger.add({"calls": 1}, owning_run(self, request.run))
        try:
            yield request
        except Exception as failure:
            self._note_failure(request, failure)
            raise

    def _exhausted(self, ledger: Ledger) -> str | None:
        for per, limit in self._limits.items():
            if ledger.used[per].get("calls", 0) >= limit:
                return f"this {per} has reached its limit of {limit} model call(s)"
        return None
