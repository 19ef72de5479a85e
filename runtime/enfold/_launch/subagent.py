"""An agent as another agent's tool.

A child has no thread of its own. If its parent is on one, the child's entries go inside those of
the parent, so that it goes on from its last step after a pause, an error or a crash.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from hashlib import sha256
from typing import Any

from .._api.requests import RunResult
from .._api.run import Run, current_run
from .._api.tool import Tool
from .._journal.child import ChildJournal
from .._loop.lifecycle import resume, start
from .._run.child_events import child_streamer
from .._run.inbox import Inbox
from .._run.questions import stored_key
from .._run.spec import RunSpec
from .._run.tool_view import ToolRun
from .._run.view import RunView
from .._support.pause import Pause
from .._values.history import OUTCOME_UNKNOWN
from ..errors import ResumeError
from ..events import Interrupt
from ..messages import ToolMessage
from .child_screen import screen_for, with_task
from .runner import PreparedRun, Runnable, describe, new_messages

_DEEPEST: ContextVar[float] = ContextVar("enfold.max_depth", default=float("inf"))
_WHY = {
    "length": "its reply was cut off at the model's length limit",
    "limit": "it reached a limit",
    "moderation": "moderation stopped it",
    "error": "its model failed",
}


def agent_tool(
    agent: Runnable, name: str | None, description: str | None, max_depth: int, inherit: bool
) -> Tool:
    if max_depth < 1:
        raise ValueError("max_depth starts at 1, which allows children but no grandchildren.")
    return Tool(
        _Delegate(agent, max_depth, inherit).run,
        name=name or agent.name,
        description=description or f"Hand a task to the agent {agent.name}, and get its answer.",
        subagents=[agent] if inherit else [],
        delegates=True,
    )


class _Delegate:
    def __init__(self, agent: Runnable, max_depth: int, inherit: bool) -> None:
        self.agent = agent
        self.max_depth = max_depth
        self.inherit = inherit

    async def run(self, task: str, run: Run) -> Any:
        """Run the child.

        Args:
            task: What to do, with every detail needed. The agent cannot see this conversation.
        """
        deepest = min(self.max_depth, _DEEPEST.get())  # a child cannot lift its parent's cap
        if run.depth >= deepest:
            return ToolMessage(
                f"The task was not handed on: agents may be nested {deepest} deep, and you are "
                "at that depth. Do it yourself.",
                is_error=True,
            )
        token = _DEEPEST.set(deepest)
        try:
            spec = self._describe(task, run)
            if isinstance(run, ToolRun) and run.turn.journal and run._is_on_this_loop():
                child = _JournaledChild(self.agent, spec, task, run)
                if child.is_lost:
                    return ToolMessage(OUTCOME_UNKNOWN, is_error=True)
                result = await child.run()
            else:
                result = await _run_child(PreparedRun(self.agent.runner, spec), run)
        finally:
            _DEEPEST.reset(token)
        if result.stop_reason is not None:
            return ToolMessage(
                f"The agent did not finish: {_WHY[result.stop_reason]}. Its incomplete answer:\n"
                f"{result.output}",
                is_error=True,
            )
        return "The agent finished without an answer." if result.output == "" else result.output

    def _describe(self, task: str, run: Run) -> RunSpec:
        spec, parent = describe(new_messages(task), context=run.context), current_run() or run
        offered = parent.turn.plan.inheritable if isinstance(parent, RunView) else ()
        if not self.inherit:  # a scope still covers the child, and shares its counts with it
            offered = tuple(one for one in offered if any(one is other for other in spec.scoped))
        return spec.replace(parent=parent, inherited=offered)


async def _run_child(child: PreparedRun, parent: Run, inbox: Inbox | None = None) -> RunResult[Any]:
    """Run or resume a child. If the parent is streamed, so is the child."""
    streamer, agent = None, child.plan.agent
    if agent and isinstance(parent, ToolRun) and (outer := parent.turn.streamer) is not None:
        step = f"{agent.name.replace(':', '_')}:{parent.call.id}"
        streamer = child_streamer(outer.sink, step, parent.turn.plan, child.plan)
    result: RunResult[Any] = await child.run(streamer, inbox)
    return result


class _JournaledChild(Inbox):
    """A child whose parent is on a thread. Its questions become the parent's."""

    def __init__(self, agent: Runnable, spec: RunSpec, task: str, parent: ToolRun) -> None:
        super().__init__()
        above = parent.turn.journal
        assert above is not None
        self._agent, self._task, self._parent = agent, task, parent
        self._spec = spec.replace(thread_id=parent.thread_id, store=above.store, expired=())
        stored = above.saved.children.get(parent.position, {})
        key = sha256(f"{agent.name}/{task}".encode(errors="replace")).hexdigest()[:16]
        # A child from before guards made keys keeps its own.
        key = parent.child_key(key if key in stored else stored_key(key, parent))
        self._slot = (_JournaledChild, parent.idempotency_key, key)
        # A retry goes on with the child that failed, and starts one that has finished anew.
        earlier: ChildJournal | None = parent.locals.get(self._slot)
        saved = None if self._slot in parent.locals else stored.get(key)
        self.is_lost = saved is not None and saved.cancelled
        self._journal = earlier or ChildJournal(
            above,
            parent.position,
            key,
            saved and with_task(saved, task),
            lambda: parent.usage if parent.is_open else None,
        )

    async def run(self) -> RunResult[Any]:
        self._parent.locals[self._slot] = self._journal
        result = await self._to_the_end()
        self._parent.locals[self._slot] = None
        return result

    async def _to_the_end(self) -> RunResult[Any]:
        has_run, refusal = False, None
        while True:
            spec, questions = self._spec, self._journal.saved.interrupts()
            if self._journal.lease.seq:
                if refusal is not None and not questions:
                    raise refusal
                answers, expired = self._answers(questions, refusal, may_pause=has_run)
                spec = spec.replace(messages=(), answers=answers, expired=expired)
            child, has_run = _ChildRun(self._agent.runner, spec), True
            child.journal = self._journal
            child.journal.screen = screen_for(self._parent, child.plan, self._task)
            try:
                result = await _run_child(child, self._parent, self)
            except ResumeError as error:
                if spec.messages:
                    raise
                refusal = error
            else:
                if result.status != "paused":
                    return result

    def _answers(
        self, questions: Sequence[Interrupt], refusal: ResumeError | None, *, may_pause: bool
    ) -> tuple[dict[str, Any], list[str]]:
        """With none, the parent pauses; but first the child does what a crash has left undone."""
        try:
            return self._parent.questions().forward(self._parent, questions)
        except Pause as pause:
            if may_pause:
                raise Pause(pause.interrupts, refusal) from None
            return {}, []

    async def fetch(self) -> list[RunSpec]:
        return []

    async def between_steps(self) -> None:
        """An actor that hands its turn over need not wait for the child's end."""
        above = self._parent.turn.inbox
        if above is not None and self._journal.is_stored and self._parent.runs_by_itself:
            await above.between_steps()


class _ChildRun(PreparedRun):
    journal: ChildJournal

    async def _work(self, run: RunView) -> RunResult[Any]:
        __tracebackhide__ = True
        run.turn.load(self.journal)
        try:
            result = await (start(run) if self.spec.messages else resume(run))
        finally:
            await self.journal.close()
        if run.turn.streamer is not None:
            await run.turn.streamer.finish(run, result)
        return result
