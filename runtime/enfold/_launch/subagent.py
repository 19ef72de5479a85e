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
from .._api.scope import DELEGATION
from .._api.tool import Tool
from .._journal.format import decode, encode
from .._journal.journal import hold
from .._loop.tool_call import ToolRun
from .._run.pauses import stored_key
from ..agent import Agent
from ..errors import ResumeError
from ..messages import ToolMessage
from ..stores import MemoryStore

_DEEPEST: ContextVar[float] = ContextVar("enfold.max_depth", default=float("inf"))
_WHY = {
    "length": "its reply was cut off at the model's length limit",
    "limit": "it reached a limit",
    "moderation": "moderation stopped it",
    "error": "its model failed",
}


def agent_tool(
    agent: Agent[Any], name: str | None, description: str | None, max_depth: int, inherit: bool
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
    def __init__(self, agent: Agent[Any], max_depth: int, inherit: bool) -> None:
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
        token, delegation = (
            _DEEPEST.set(deepest),
            DELEGATION.set((current_run() or run, self.inherit)),
        )
        try:
            if isinstance(run, ToolRun) and run.thread_id is not None:
                result = await _run_pausable(self.agent, task, run, run.thread_id)
            else:
                result = await self.agent.run(task, context=run.context)
        finally:
            DELEGATION.reset(delegation)
            _DEEPEST.reset(token)
        if result.stop_reason is not None:
            return ToolMessage(
                f"The agent did not finish: {_WHY[result.stop_reason]}. Its incomplete answer:\n"
                f"{result.output}",
                is_error=True,
            )
        return "The agent finished without an answer." if result.output == "" else result.output


async def _run_pausable(
    agent: Agent[Any], task: str, run: ToolRun, thread_id: str
) -> RunResult[Any]:
    key = sha256(f"{agent.name}/{task}".encode(errors="replace")).hexdigest()[:16]
    if key not in run._children:  # a child from before the guards made keys keeps its own
        key = stored_key(key, run)
    slot = (_Delegate, run.idempotency_key, key)
    child = run.locals.pop(slot, None) or await _restored(agent, run._children.get(key), thread_id)
    try:
        result = await _to_the_end(child, task, run, thread_id, key)
    except BaseException:
        run.locals[slot] = child  # a retry goes on from here, and repeats no approved call
        raise
    run._children = {other: saved for other, saved in run._children.items() if other != key}
    return result


async def _restored(agent: Agent[Any], saved: Raw | None, thread_id: str) -> Agent[Any]:
    """The agent on a store of its own, which holds the paused run if there is one."""
    child = object.__new__(type(agent))  # `replace` would build the chains of hooks again
    vars(child).update(vars(agent), store=MemoryStore())
    if saved is not None:
        async with hold(child.store, thread_id) as journal:
            await journal.write(decode(bytes(saved), thread_id), "paused")
    return child


async def _to_the_end(
    child: Agent[Any], task: str, run: ToolRun, thread_id: str, key: str
) -> RunResult[Any]:
    result: RunResult[Any] | None
    if (thread := await child.threads.get(thread_id)) is None:
        result = await child.run(task, thread_id=thread_id, context=run.context)
    else:
        result = await _resumed(child, run, thread_id, run.forward(thread.interrupts))
    while result is None or result.status == "paused":
        async with hold(child.store, thread_id) as journal:
            run._children = {**run._children, key: Raw(encode(journal.saved.base()))}
            questions = journal.saved.interrupts()
        result = await _resumed(child, run, thread_id, run.forward(questions))
    return result


async def _resumed(
    child: Agent[Any], run: ToolRun, thread_id: str, answers: dict[str, Any]
) -> RunResult[Any] | None:
    """None if the child refuses. Its questions are then asked again, and the parent refuses too."""
    try:
        return await child.resume(thread_id, answers, context=run.context)
    except ResumeError as error:
        if not (thread := await child.threads.get(thread_id)) or not thread.interrupts:
            raise
        run._turn.refusal = error
        return None
