"""All the tool calls of one reply: run side by side, then merged in call order."""

from __future__ import annotations

from collections.abc import Awaitable, Iterator, Mapping
from typing import Any

import anyio

from .._api.output import ANSWER_TOOL, OutputSchema
from .._api.tool import Tool
from .._journal.format import UNTOUCHED, CallRecord
from .._run.pauses import Pause
from .._run.turn import Turn
from .._support.concurrency import reraise, task_group, unwrap
from .._values.history import error_result
from .._values.schema import convert
from .._values.state import NOTHING, State
from ..events import ToolEnd
from ..messages import Message, ToolCall, ToolMessage
from .tool_call import run_call

_Job = tuple[int, ToolCall, Tool | None]


def run_calls(turn: Turn, calls: Mapping[int, ToolCall], limit: int) -> Awaitable[None]:
    """Give each call a result in `turn.calls`, or raise one `Pause` for all that must wait."""
    if len(calls) == 1 and not turn.calls and turn.journal is None:  # it cannot pause, either
        [(position, call)] = calls.items()
        return run_call(turn, position, call, turn.find_tool(call.name))
    return _run_calls(turn, calls, limit)


async def _run_calls(turn: Turn, calls: Mapping[int, ToolCall], limit: int) -> None:
    __tracebackhide__ = True
    records = turn.calls
    jobs = [
        (position, call, turn.find_tool(call.name))
        for position, call in calls.items()
        if position not in records or await _must_run(turn, position, call)
    ]
    if len(calls) == len(jobs) == 1:
        await run_call(turn, *jobs[0])
    else:
        await _batch_by_batch(turn, jobs, limit)
    if turn.journal is not None and any(record.waiting for record in records.values()):
        await turn.journal.flush(turn.usage)
        raise Pause(())  # the questions are in the records of their calls


async def _batch_by_batch(turn: Turn, jobs: list[_Job], limit: int) -> None:
    """A batch sees the updates of all calls before it. A `run_alone` call keeps its place."""
    __tracebackhide__ = True
    state, waiting, passed = None, False, 0
    for batch in _batches(jobs):
        for position in range(passed, batch[0][0]):
            record = turn.calls.get(position, UNTOUCHED)
            waiting |= bool(record.waiting)
            for changes in record.updates:
                before = state or turn.state
                state = State(before, **turn.reduced(before, _revived(turn, changes)))
        passed = batch[0][0]
        if waiting and _is_alone(batch[0]):
            return
        await _side_by_side(turn, batch, limit, state)
        if _is_alone(batch[0]) and turn.calls[passed].waiting:
            return


async def _must_run(turn: Turn, position: int, call: ToolCall) -> bool:
    """Decide on a call that an earlier pass reached, before a pause, an error or a crash."""
    record = turn.calls[position]
    if record.waiting and turn.journal is not None:
        return any(interrupt.id in turn.journal.saved.answers for interrupt in record.waiting)
    if record.started and not record.repeatable:
        turn.calls[position] = CallRecord(result=record.outcome(call))
        if turn.narrator is not None:
            await turn.narrator.send(ToolEnd(call, record.outcome(call)))
        return False
    return record.result is None


def _is_alone(job: _Job) -> bool:
    return job[2] is not None and job[2].run_alone


def _batches(jobs: list[_Job]) -> Iterator[list[_Job]]:
    batch: list[_Job] = []
    for job in jobs:
        if batch and (_is_alone(job) or _is_alone(batch[0])):
            yield batch
            batch = []
        batch.append(job)
    if batch:
        yield batch


async def _side_by_side(turn: Turn, jobs: list[_Job], limit: int, state: State | None) -> None:
    errors: list[BaseException] = []
    slots = anyio.Semaphore(limit, fast_acquire=True) if len(jobs) > limit else None

    async def work(job: _Job) -> None:
        try:
            if not errors:
                await run_call(turn, *job, state)
        except (Exception, anyio.get_cancelled_exc_class()) as error:
            if not isinstance(error, Exception):  # a stray one, unless it is raised again here
                await anyio.lowlevel.checkpoint_if_cancelled()
            errors.append(unwrap(error))
            group.cancel_scope.cancel()
        if slots is not None:
            slots.release()

    async with task_group() as group:
        for job in jobs:
            if slots is not None:
                await slots.acquire()  # here, so that a call that waits has no task yet
            group.start_soon(work, job)
    if errors:
        for other in errors[1:]:
            errors[0].add_note(f"A parallel tool call also raised {type(other).__name__}.")
        reraise(errors[0])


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
        turn.calls[position] = CallRecord(result=result, invalid=not accepted)
    return accepted


def close_calls(turn: Turn, calls: Mapping[int, ToolCall]) -> None:
    """Put the outcome of each call into the history, and its updates into the state."""
    records, turn.calls = turn.calls, NOTHING
    results: list[ToolMessage] = []
    updates: list[dict[str, Any]] = []
    for position, call in calls.items():
        record = records.get(position, UNTOUCHED)
        results.append(record.result or record.outcome(call))
        updates += record.updates
    if results and turn.valid + 1 == len(turn.messages):  # all was valid up to their reply
        turn.valid += 1 + len(results)
    turn.append(results)
    if updates:
        turn.update_in_order([_revived(turn, changes) for changes in updates])


def _revived(turn: Turn, changes: Mapping[str, Any]) -> Mapping[str, Any]:
    if turn.journal is None:
        return changes
    load = turn.plan.state_schema.load
    return {
        key: convert(data, list[Message]) if key == "append" else load(key, data, change=True)
        for key, data in changes.items()
    }
