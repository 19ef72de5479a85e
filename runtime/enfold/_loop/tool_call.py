"""One tool call: its view of the run, its way through the hooks, and the function itself."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import anyio
import anyio.to_thread
import msgspec
from anyio.lowlevel import checkpoint

from .._api.countdown import Countdown
from .._api.requests import ToolRequest
from .._api.run import CURRENT, Run
from .._api.tool import Tool
from .._journal.format import UNTOUCHED, CallRecord
from .._journal.journal import Journal
from .._run.pauses import Asker, Pause, stored_question
from .._run.turn import Turn, read_jump
from .._support.concurrency import reraise, run_to_end, unwrap
from .._values.history import error_result
from .._values.input import to_messages
from .._values.schema import plain
from .._values.state import NOTHING, State
from .._values.tool_result import read_result, to_result
from ..errors import ResumeError, StateError
from ..events import Interrupt, ToolEnd, ToolStart
from ..messages import ToolCall, ToolMessage

_STARTED = CallRecord(started=True)
_REPEATABLE = CallRecord(started=True, repeatable=True)


class ToolRun(Run):
    """The run as one call sees it. Its updates wait in `_updates` until the round ends."""

    __slots__ = (
        "_attempts", "_before", "_body_asker", "_call", "_children", "_completed", "_in_body",
        "_invalid", "_kept", "_kept_values", "_position", "_records", "_state", "_undelivered",
        "_updates",
    )  # fmt: skip

    def __init__(self, turn: Turn, position: int, call: ToolCall, state: State | None) -> None:
        self._turn = turn
        self._position = position
        self._call = call
        self._state, self._kept_values = state, NOTHING
        self._records = turn.calls  # of its own round, which a hook's background task may outlive
        self._before = turn.calls.get(position, UNTOUCHED)
        self._children = self._before.children
        self._updates: tuple[dict[str, Any], ...] = ()
        self._attempts = 0
        self._inner_ran = self._in_body = self._invalid = self._undelivered = False
        self._completed = False  # whether any attempt has run to its end
        self._asker = None
        self._body_asker: Asker | None = None
        self._kept: tuple[ToolCall, ToolMessage] | None = None  # a result still among the hooks

    @property
    def state(self) -> State:
        kept, seen = self._turn.kept, self._kept_values
        self._kept_values = kept
        if self._state is None:
            return self._turn.state
        if kept is not seen:  # kept values take effect at once, whoever set them
            new = {key: value for key, value in kept.items() if seen.get(key, self) is not value}
            self._state = State(self._state, **new)
        return self._state

    @property
    def tool_call(self) -> ToolCall:
        return self._call

    @property
    def idempotency_key(self) -> str:
        return f"{self.id}:{self.step}:{self._position}"

    @property
    def answered(self) -> Sequence[Interrupt]:
        if not self._before.asked_by_hook or (journal := self._turn.journal) is None:
            return ()
        read = self._asker.used if self._asker else ()
        answers = journal.saved.answers
        return [one for one in self._before.waiting if one.id in answers and one.id not in read]

    def _has_asked(self, id: str) -> bool:
        journal = self._turn.journal
        answered = journal is not None and id in journal.saved.answers
        return answered or any(one.id == id for one in self._before.waiting)

    def _update(self, changes: dict[str, Any]) -> None:
        turn = self._turn
        if "messages" in changes:
            raise StateError(
                'A tool call cannot replace the history. Use "append", or do it in before_model.'
            )
        read_jump(changes)
        values, _ = turn.reduce(self.state, changes)
        if "append" in changes:
            changes["append"] = to_messages(changes["append"])
        if turn.journal is not None:  # the change itself goes into the call's record
            dump = partial(turn.plan.state_schema.dump, change=True)
            changes = {
                key: msgspec.json.decode(dump(key, value)) if key in values else plain(value)
                for key, value in changes.items()
            }
        self._state = State(self.state, **values)
        self._updates += (changes,)

    def _ask(self) -> Asker:
        place = f"{self.step}:tools:{self._position}"
        if self._in_body:
            self._body_asker = self._body_asker or Asker(f"{place}:body", shared=False)
            return self._body_asker
        self._asker = self._asker or Asker(place, shared=True)
        return self._asker

    def _record(self, record: CallRecord) -> None:
        turn = self._turn
        self._records[self._position] = record
        if turn.journal is not None:
            turn.journal.note(self._position, record)

    def _record_result(self, result: ToolMessage) -> ToolMessage:
        call = self._call
        if result.tool_call_id != call.id or not result.name:
            result = result.replace(tool_call_id=call.id, name=result.name or call.name)
        self._record(CallRecord(False, False, result, self._updates, self._invalid))
        return result


async def run_call(
    turn: Turn, position: int, call: ToolCall, tool: Tool | None, state: State | None = None
) -> None:
    """Take a call through the hooks, and leave its result or its pause in `turn.calls`."""
    __tracebackhide__ = True
    run = ToolRun(turn, position, call, state)
    token = CURRENT.set(run)
    try:
        if turn.narrator is not None:
            await turn.narrator.send(ToolStart(call))
        result = run._record_result(await turn.plan.call_tool(ToolRequest(run, call, tool)))
    except Pause as pause:
        by_hook, children = run._body_asker is None, run._children
        with anyio.CancelScope(shield=True):  # or the questions, and a paused child, are lost
            waiting = tuple([await stored_question(one, run) for one in pause.interrupts])
        run._record(CallRecord(waiting=waiting, asked_by_hook=by_hook, children=children))
        return
    except anyio.get_cancelled_exc_class():
        # The function finished, so keep its result, unless a guard has yet to see it.
        if run._kept and turn.plan.guarded.isdisjoint(("wrap_tool_call", "wrap_tool_attempt")):
            run._record_result(run._kept[1])
        raise
    finally:
        CURRENT.reset(token)
    if turn.journal is not None:
        await turn.journal.flush(turn.usage)
    if turn.narrator is not None:
        await turn.narrator.send(ToolEnd(call, result))


async def execute(request: ToolRequest) -> ToolMessage:
    """Innermost in the tool hooks: check the arguments, mark the start, call the function."""
    __tracebackhide__ = True
    run, call, tool = request.run, request.tool_call, request.tool
    assert isinstance(run, ToolRun)
    if run._attempts:
        await checkpoint()  # so that an endless retry can be cancelled
        if run._undelivered and run._kept and run._kept[0] == call:
            run._undelivered = False
            return run._kept[1]
    run._attempts += 1
    if call.name != run._call.name and (tool is None or tool.name == run._call.name):
        tool = run._turn.find_tool(call.name)  # a hook renamed the call
    try:
        if tool is None and call.name in run._turn.shadowed:
            raise ValueError("the run was interrupted, and the tool must be called anew")
        if tool is None:
            raise ValueError(_no_such_tool(run._turn, call.name))
        if call.broken_args is not None and not call.args:
            raise ValueError("its arguments are not a JSON object")
        arguments = tool.validate(call.args)
    except ValueError as error:
        run._invalid = True
        return error_result(call, f"{call.name} was not run: {error}. Correct the call.")
    if (name := tool._arguments.run_parameter) is not None:
        arguments[name] = run
    if run._before.asked_by_hook:
        _check_answers_were_read(run)

    before = run._updates, run._state
    run._invalid, run._kept, run._body_asker = False, None, None
    try:
        if tool._is_async:
            if writing := _mark_start(run, tool):
                await writing
            result = await read_result(await tool.function(**arguments), call)
        else:
            result = await _in_thread(run, tool, call, partial(tool.function, **arguments))
        run._kept, run._undelivered, run._completed = (call, result), False, True
        return result
    except BaseException as error:
        if run._kept is None:  # a failed attempt changes no state
            run._updates, run._state = before
        reraise(unwrap(error))
    finally:
        run._in_body, run._inner_ran = False, True


def _no_such_tool(turn: Turn, name: str) -> str:
    if name in turn.withheld:
        return "it is not among the tools that you were offered"
    names = ", ".join({tool.name: tool for tool in turn.offered})
    return f"there is no such tool. The tools are: {names}" if names else "there is no such tool"


def _mark_start(run: ToolRun, tool: Tool) -> Awaitable[None] | None:
    """Note that the function is about to be called. On a thread, there is a write to await."""
    turn, mark = run._turn, _REPEATABLE if tool.idempotent else _STARTED
    run._in_body, run._inner_ran = True, run._completed
    earlier = run._records.get(run._position, UNTOUCHED)
    if earlier is _STARTED or earlier.result is not None:  # a retry, or a hook has answered
        return None
    run._record(mark)
    return None if turn.journal is None else _write_mark(run, turn.journal, earlier)


async def _write_mark(run: ToolRun, journal: Journal, earlier: CallRecord) -> None:
    try:
        await journal.flush(run.usage)
    except BaseException:
        run._record(earlier)  # the function will not be called after all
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
            run._kept, run._undelivered = (call, to_result(value, call)), True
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
    return run._kept[1] if run._kept else await read_result(await value, call)


def _check_answers_were_read(run: ToolRun) -> None:
    """A call that waited for a decision must not run because nobody was there to read it."""
    used = run._asker.used if run._asker else set()
    if not any(interrupt.id in used for interrupt in run._before.waiting):
        run._turn.refusal = ResumeError(
            f"A hook paused the call to {run._call.name}, and no hook has read the answer, so it "
            "was not run, and the question stays open. Resume with the middleware that the run "
            "had when it paused."
        )
        raise Pause(run._before.waiting)
