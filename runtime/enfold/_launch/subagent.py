"""An agent as another agent's tool.

A child has no thread in any store of the user's. It keeps its journal in memory, and only when
it pauses is that saved, inside the record of the parent's call. So it is listed, forked and
deleted with its parent, and its answer is not stored before the parent's guards have seen it.
"""

from __future__ import annotations

from contextvars import ContextVar
from hashlib import sha256
from typing import Any

from msgspec import Raw

from .._api.requests import RunResult
from .._api.run import Run, current_run
from .._api.tool import Tool
from .._journal.format import decode, encode
from .._journal.journal import hold
from .._run.child_events import child_streamer
from .._run.questions import stored_key
from .._run.spec import RunSpec
from .._run.tool_view import ToolRun
from .._run.view import RunView
from .._support.pause import Pause
from ..errors import ResumeError
from ..messages import ToolMessage
from ..stores import MemoryStore, Store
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
            if isinstance(run, ToolRun) and run.thread_id is not None:
                result = await _PausableChild(self.agent, spec, task, run).run()
            else:
                result = await _run_child(self.agent, spec, run)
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


async def _run_child(agent: Runnable, spec: RunSpec, parent: Run) -> RunResult[Any]:
    """Run or resume a child. If the parent is streamed, so is the child."""
    child, streamer = PreparedRun(agent.runner, spec), None
    if isinstance(parent, ToolRun) and (outer := parent.turn.streamer) is not None:
        step = f"{agent.name.replace(':', '_')}:{parent.call.id}"
        streamer = child_streamer(outer.sink, step, parent.turn.plan, child.plan)
    result: RunResult[Any] = await child.run(streamer)
    return result


class _PausableChild:
    """A child whose parent is on a thread. Its questions become the parent's."""

    def __init__(self, agent: Runnable, spec: RunSpec, task: str, parent: ToolRun) -> None:
        assert parent.thread_id is not None
        self._agent, self._spec, self._parent = agent, spec, parent
        self._thread_id = parent.thread_id
        self._key = sha256(f"{agent.name}/{task}".encode(errors="replace")).hexdigest()[:16]
        if self._key not in parent.children:  # a child from before guards made keys keeps its own
            self._key = stored_key(self._key, parent)

    async def run(self) -> RunResult[Any]:
        parent = self._parent
        slot = (_PausableChild, parent.idempotency_key, self._key)
        store = parent.locals.pop(slot) if slot in parent.locals else await self._restored()
        try:
            result = await self._to_the_end(store)
        except BaseException:
            parent.locals[slot] = store  # a retry goes on from here, and repeats no approved call
            raise
        parent.set_child(self._key, None)
        return result

    async def _restored(self) -> Store:
        """A store of the child's own, which holds its paused run if there is one."""
        store = MemoryStore()
        if (saved := self._parent.children.get(self._key)) is not None:
            async with hold(store, self._thread_id) as journal:
                await journal.write(decode(bytes(saved), self._thread_id), "paused")
        return store

    async def _to_the_end(self, store: Store) -> RunResult[Any]:
        spec = self._spec.replace(thread_id=self._thread_id, store=store, expired=())
        if await store.read(self._thread_id) is None:
            result = await _run_child(self._agent, spec, self._parent)
            if result.status != "paused":
                return result
        refusal = None
        while True:
            answers, expired = await self._answers(store, refusal)
            try:
                resumed = spec.replace(messages=(), answers=answers, expired=expired)
                result = await _run_child(self._agent, resumed, self._parent)
            except ResumeError as error:
                refusal = error
            else:
                if result.status != "paused":
                    return result

    async def _answers(
        self, store: Store, refusal: ResumeError | None
    ) -> tuple[dict[str, Any], list[str]]:
        """The answers to the child's questions. If there are none, the parent pauses for them."""
        async with hold(store, self._thread_id) as journal:
            questions = journal.saved.interrupts()
            if questions:
                self._parent.set_child(self._key, Raw(encode(journal.saved.base())))
        if refusal is not None and not questions:
            raise refusal
        try:
            return self._parent.questions().forward(self._parent, questions)
        except Pause as pause:
            raise Pause(pause.interrupts, refusal) from None
