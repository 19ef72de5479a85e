"""All the tool calls of one reply: run side by side, then merged in call order."""

from __future__ import annotations

from collections.abc import Awaitable, Iterator, Mapping
from typing import Any, NamedTuple

import anyio

from .._api.output import ANSWER_TOOL, OutputSchema
from .._api.tool import Tool
from .._journal.format import UNTOUCHED, CallRecord
from .._run.cursor import read_jump
from .._run.tool_view import recorded_changes
from .._run.turn import Turn
from .._support.concurrency import reraise, task_group, unwrap
from .._support.pause import Pause
from .._values.history import CUT_OFF, error_result, open_calls
from .._values.state import State
from ..events import ToolEnd
from ..messages import ToolCall, ToolMessage
from .tool_call import run_call


class _Call(NamedTuple):
    position: int
    call: ToolCall
    tool: Tool | None

    @property
    def runs_alone(self) -> bool:
        return self.tool is not None and self.tool.run_alone


def _coerced(call: ToolCall, tool: Tool | None) -> ToolCall:
    """Arguments are coerced before any hook, so that a rule judges the values that will be used."""
    if tool is None or (args := tool.coerce(call.args)) is call.args:
        return call
    return call.replace(args=args)


def _prepared(turn: Turn, position: int, call: ToolCall) -> _Call:
    tool = turn.calls.find_tool(call.name)
    return _Call(position, _coerced(call, tool), tool)


def run_calls(turn: Turn, calls: Mapping[int, ToolCall], limit: int) -> Awaitable[object]:
    """Record a result for each call, or raise one `Pause` for all that must wait."""
    if len(calls) == 1 and not turn.calls.records and turn.journal is None:  # it cannot pause
        [(position, call)] = calls.items()
        tool = turn.calls.find_tool(call.name)
        return run_call(turn, position, _coerced(call, tool), tool)
    return _run_calls(turn, calls, limit)


async def _run_calls(turn: Turn, calls: Mapping[int, ToolCall], limit: int) -> None:
    __tracebackhide__ = True
    records = turn.calls.records
    to_run = [
        _prepared(turn, position, call)
        for position, call in calls.items()
        if position not in records or await _must_run(turn, position, call)
    ]
    if len(calls) == len(to_run) == 1:
        outcomes = [await run_call(turn, *to_run[0])]
    else:
        outcomes = await _batch_by_batch(turn, to_run, limit)
    if turn.journal is not None and any(record.waiting for record in records.values()):
        await turn.journal.flush(turn.usage)
        refusals = (one.refusal for one in outcomes if isinstance(one, Pause) and one.refusal)
        raise Pause((), next(refusals, None))  # the questions are in the records of their calls


async def _batch_by_batch(turn: Turn, calls: list[_Call], limit: int) -> list[ToolMessage | Pause]:
    """A batch sees the updates of all calls before it. A `run_alone` call keeps its place."""
    __tracebackhide__ = True
    conversation, records = turn.conversation, turn.calls.records
    outcomes: list[ToolMessage | Pause] = []
    state, waiting, passed = None, False, 0
    for batch in _batches(calls):
        for position in range(passed, batch[0].position):
            record = records.get(position, UNTOUCHED)
            waiting |= bool(record.waiting)
            for changes in record.updates:
                before = state or conversation.state
                values = conversation.reduced(before, recorded_changes(turn, changes))
                state = State(before, **values)
        passed = batch[0].position
        if waiting and batch[0].runs_alone:
            break
        outcomes += await _side_by_side(turn, batch, limit, state)
        if batch[0].runs_alone and records[passed].waiting:
            break
    return outcomes


async def _must_run(turn: Turn, position: int, call: ToolCall) -> bool:
    """Decide on a call that an earlier pass reached, before a pause, an error or a crash."""
    record = turn.calls.records[position]
    if record.waiting and turn.journal is not None:
        return any(interrupt.id in turn.journal.saved.answers for interrupt in record.waiting)
    if record.started and not record.repeatable:
        result = turn.conversation.as_recorded(record.outcome(call))
        turn.calls.records[position] = CallRecord(result=result)
        if turn.streamer is not None:
            await turn.streamer.send(ToolEnd(call, result))
        return False
    return record.result is None


def _batches(calls: list[_Call]) -> Iterator[list[_Call]]:
    batch: list[_Call] = []
    for one in calls:
        if batch and (one.runs_alone or batch[0].runs_alone):
            yield batch
            batch = []
        batch.append(one)
    if batch:
        yield batch


async def _side_by_side(
    turn: Turn, calls: list[_Call], limit: int, state: State | None
) -> list[ToolMessage | Pause]:
    outcomes: list[ToolMessage | Pause] = []
    errors: list[BaseException] = []
    slots = anyio.Semaphore(limit, fast_acquire=True) if len(calls) > limit else None

    async def work(one: _Call) -> None:
        try:
            if not errors:
                outcomes.append(await run_call(turn, *one, state))
        except (Exception, anyio.get_cancelled_exc_class()) as error:
            if not isinstance(error, Exception):
                # A real cancellation is raised again here. One that a tool raised by itself, as by
                # awaiting a cancelled future, is that tool's failure.
                await anyio.lowlevel.checkpoint_if_cancelled()
            errors.append(unwrap(error))
            group.cancel_scope.cancel()
        if slots is not None:
            slots.release()

    async with task_group() as group:
        for one in calls:
            if slots is not None:
                await slots.acquire()  # here, so that a call that waits has no task yet
            group.start_soon(work, one)
    if errors:
        for other in errors[1:]:
            errors[0].add_note(f"A parallel tool call also raised {type(other).__name__}.")
        reraise(errors[0])
    return outcomes


def take_answer(turn: Turn, calls: Mapping[int, ToolCall], output: OutputSchema) -> bool:
    """Settle the calls that give the structured answer, which no tool hook sees."""
    answers = {position: call for position, call in calls.items() if call.name == ANSWER_TOOL}
    accepted = False
    for position, call in answers.items():
        try:
            if len(answers) > 1:
                raise ValueError("there must be exactly one")
            output.parse(call)
        except ValueError as error:
            result = error_result(call, f"The answer was not accepted: {error}. Correct it.")
        else:
            result, accepted = ToolMessage("Accepted.", call.id, False, call.name), True
        turn.calls.records[position] = CallRecord(result=result, invalid=not accepted)
    return accepted


def refuse_cut_off_calls(turn: Turn, calls: Mapping[int, ToolCall]) -> None:
    """Arguments may be missing from any call of a cut-off reply, and so may whole calls."""
    for position, call in calls.items():
        turn.calls.records[position] = CallRecord(result=error_result(call, CUT_OFF))
    close_calls(turn, calls)


def close_calls(turn: Turn, calls: Mapping[int, ToolCall]) -> None:
    """Put the outcome of each call into the history, and its updates into the state."""
    records = turn.calls.close_records()
    results: list[ToolMessage] = []
    updates: list[dict[str, Any]] = []
    for position, call in calls.items():
        record = records.get(position, UNTOUCHED)
        results.append(record.result or record.outcome(call))
        updates += record.updates
    turn.conversation.append_results(results)
    if updates:
        turn.conversation.update_in_order([recorded_changes(turn, one) for one in updates])
        for changes in updates:
            turn.cursor.request_jump(read_jump(changes))


def abandon_calls(turn: Turn) -> None:
    """Give up the round that is under way. Its calls get the outcomes that are known."""
    has_round = turn.cursor.phase in ("after_model", "tools")
    if has_round and (calls := open_calls(turn.conversation.messages)):
        close_calls(turn, calls)
    turn.calls.close_records()
