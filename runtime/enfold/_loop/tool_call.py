"""One tool call: its way through the hooks, and the function itself."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio
import anyio.to_thread
from anyio.lowlevel import checkpoint

from .._api.countdown import Countdown
from .._api.requests import ToolRequest
from .._api.run import CURRENT
from .._api.tool import Tool
from .._journal.format import CallRecord
from .._journal.journal import Journal
from .._run.calls import Calls
from .._run.questions import stored_question
from .._run.tool_view import ToolRun
from .._run.turn import Turn
from .._support.concurrency import reraise, run_to_end, unwrap
from .._support.pause import Pause
from .._values.files import checked_result
from .._values.history import error_result
from .._values.state import State
from .._values.tool_result import as_message, read_result, to_result
from ..errors import ResumeError
from ..events import ToolEnd, ToolStart
from ..messages import ToolCall, ToolMessage

_STARTED = CallRecord(started=True)
_REPEATABLE = CallRecord(started=True, repeatable=True)


async def run_call(
    turn: Turn, position: int, call: ToolCall, tool: Tool | None, state: State | None = None
) -> ToolMessage | Pause:
    """Take a call through the hooks. Record its result or its pause, and return that."""
    __tracebackhide__ = True
    run = ToolRun(turn, position, call, state)
    token = CURRENT.set(run)
    try:
        if turn.streamer is not None:
            await turn.streamer.send(ToolStart(call))
        result = await turn.plan.call_tool(ToolRequest(run, call, tool))
        agent, is_answer = turn.plan.agent, tool is not None and tool.return_direct
        if not isinstance(result.content, str) and agent is not None and not is_answer:
            result = checked_result(result, agent.model.supports_file)
        result = run.record_result(result)
    except Pause as pause:
        with anyio.CancelScope(shield=True):  # or the questions are lost
            waiting = tuple([await stored_question(one, run) for one in pause.interrupts])
        run.record_pause(waiting)
        return Pause(waiting, pause.refusal)
    except anyio.get_cancelled_exc_class():
        # The function finished, so keep its result, unless a guard has yet to see it.
        if run.pending and turn.plan.guarded.isdisjoint(("wrap_tool_call", "wrap_tool_attempt")):
            run.record_result(run.pending[1])
        raise
    finally:
        CURRENT.reset(token)
    if turn.journal is not None:
        await turn.journal.flush(turn.usage)
    if turn.streamer is not None:
        await turn.streamer.send(ToolEnd(call, result))
    return result


async def execute(request: ToolRequest) -> ToolMessage:
    """Innermost in the tool hooks: check the arguments, mark the start, call the function."""
    __tracebackhide__ = True
    run, call, tool = request.run, request.tool_call, request.tool
    assert isinstance(run, ToolRun)
    if run.attempts:
        await checkpoint()  # so that an endless retry can be cancelled
        if run.is_undelivered and run.pending and run.pending[0] == call:
            run.is_undelivered = False
            return run.pending[1]
    run.attempts += 1
    if call.name != run.call.name and (tool is None or tool.name == run.call.name):
        tool = run.turn.calls.find_tool(call.name)  # a hook renamed the call
    try:
        if tool is None and call.name in run.turn.calls.shadowed:
            raise ValueError("the run was interrupted, and the tool must be called anew")
        if tool is None:
            raise ValueError(_no_such_tool(run.turn.calls, call.name))
        if call.broken_args is not None and not call.args:
            raise ValueError("its arguments are not a JSON object")
        arguments = tool.validate(call.args)
    except ValueError as error:
        run.is_invalid = True
        return error_result(call, f"{call.name} was not run: {error}. Correct the call.")
    if (name := tool.run_parameter) is not None:
        arguments[name] = run
    if run.earlier.asked_by_hook and not run.hooks_have_read_an_answer:
        raise _unread_answers(run)

    before = run.begin_attempt()
    run.is_invalid, run.pending = False, None
    try:
        if tool.is_async:
            if writing := _mark_start(run, tool):
                await writing
            got = await tool.function(**arguments)
            result = as_message(got, call) if type(got) is str else await read_result(got, call)
        else:
            result = await _in_thread(run, tool, call, partial(tool.function, **arguments))
        run.pending, run.is_undelivered, run.has_completed = (call, result), False, True
        return result
    except BaseException as error:
        if run.pending is None:  # a failed attempt changes no state
            run.undo_attempt(before)
        reraise(unwrap(error))
    finally:
        run.in_tool_body = run.may_pause = False


def _no_such_tool(calls: Calls, name: str) -> str:
    if name in calls.withheld:
        return "it is not among the tools that you were offered"
    names = ", ".join({tool.name: tool for tool in calls.offered})
    return f"there is no such tool. The tools are: {names}" if names else "there is no such tool"


def _mark_start(run: ToolRun, tool: Tool) -> Awaitable[None] | None:
    """Note that the function is about to be called. On a thread, there is a write to await."""
    turn = run.turn
    run.in_tool_body, run.may_pause = True, not run.has_completed
    if turn.journal is None and not turn.plan.wrap_agent:
        return None  # Nothing can take this run up again, so nothing would read the mark.
    earlier = run.record
    if earlier is _STARTED or earlier.result is not None:  # a retry, or a hook has answered
        return None
    run.set_record(_REPEATABLE if tool.idempotent or tool.delegates else _STARTED)
    return None if turn.journal is None else _write_mark(run, turn.journal, earlier)


async def _write_mark(run: ToolRun, journal: Journal, earlier: CallRecord) -> None:
    try:
        await run.turn.stop_if_cancelled()
        await journal.flush(run.turn.usage)
    except BaseException:
        run.set_record(earlier)  # the function will not be called after all
        raise


async def _in_thread(
    run: ToolRun, tool: Tool, call: ToolCall, function: Callable[[], Any]
) -> ToolMessage:
    def work() -> Any:
        try:
            value = function()
        except Pause as pause:
            return pause
        if not inspect.isawaitable(value):  # kept, in case a native cancellation takes its place
            run.pending, run.is_undelivered = (call, to_result(value, call)), True
        return value

    workers = anyio.to_thread.current_default_thread_limiter()
    with Countdown.stopped(run):  # other calls hold the threads, and this one has not begun
        await workers.acquire()
    try:
        if writing := _mark_start(run, tool):
            await writing
        # A thread cannot be stopped, so wait for it: no side effect may outlive its call.
        in_thread = partial(anyio.to_thread.run_sync, work, limiter=anyio.CapacityLimiter(1))
        value = await run_to_end(in_thread)
    finally:
        workers.release()
    if isinstance(value, Pause):
        raise value
    return run.pending[1] if run.pending else await read_result(await value, call)


def _unread_answers(run: ToolRun) -> Pause:
    """A call that waited for a decision must not run because nobody was there to read it."""
    refusal = ResumeError(
        f"A hook paused the call to {run.call.name}, and no hook has read the answer, so it was "
        "not run, and the question stays open. Resume with the middleware that the run had when "
        "it paused."
    )
    return Pause(run.earlier.waiting, refusal)
