"""The loop: hooks, the model, tools, and again.

The cursor always names what comes next, so a run can stop anywhere and be taken up there.
"""

from __future__ import annotations

from collections.abc import Awaitable
from contextlib import suppress

from anyio.lowlevel import checkpoint

from .._api.output import ANSWER_TOOL
from .._api.requests import ModelRequest
from .._api.run import AgentSettings
from .._journal.format import Phase
from .._run.cursor import TO_AGENT
from .._run.turn import Turn
from .._run.view import RunView
from .._support.pause import Pause
from .._values.history import open_calls, stop_reason, with_distinct_ids
from .._values.state import History
from ..errors import (
    BadRequestError,
    ContextOverflowError,
    OutputError,
    StepLimitError,
    StoreError,
    ToolCallError,
)
from ..messages import AssistantMessage, UserMessage
from .handoff import Handoff
from .model_call import with_shorter_results
from .node_hooks import run_node_hooks, screened
from .result import Result, attempted_answer, result_of
from .tool_round import close_calls, refuse_cut_off_calls, run_calls, take_answer
from .unsent import note_unsent


def until_paused(run: RunView) -> Awaitable[Result]:
    """Go on until the run is done or paused. Only a run on a thread can pause."""
    return _loop(run) if run.turn.journal is None else _pausable_loop(run)


async def _pausable_loop(run: RunView) -> Result:
    __tracebackhide__ = True
    try:
        return await _loop(run)
    except Pause as pause:
        return await paused(run.turn, pause)


async def paused(turn: Turn, pause: Pause) -> Result:
    if turn.journal is None:
        raise pause  # This run has no thread, so the pause belongs to an outer run.
    await turn.commit("paused", pause.interrupts, release=not turn.plan.wrap_agent)
    if pause.refusal is not None:
        raise pause.refusal from None
    return result_of(turn, turn.journal.saved.interrupts())


async def _loop(run: RunView) -> Result:
    """A `Pause` or an error leaves the cursor in the phase where it arose."""
    __tracebackhide__ = True
    turn = run.turn
    plan, cursor, conversation = turn.plan, turn.cursor, turn.conversation
    agent, journal, streamer, cancels = plan.agent, turn.journal, turn.streamer, turn.cancels
    assert agent is not None
    has_jumped = False

    if cursor.phase == "start":
        conversation.append(cursor.input)
        cursor.phase, cursor.input = "before_agent", ()

    if cursor.phase == "before_agent":
        if plan.before_agent:
            await run_node_hooks(run, plan.before_agent)
        if cursor.jump == "end" or (cursor.jump == "tools" and open_calls(conversation.messages)):
            cursor.phase = "before_model"  # with the jump pending, only its guards run
        else:
            has_jumped = _go(turn, agent, "before_model")

    while cursor.phase != "done":
        if has_jumped:
            has_jumped = False
            await checkpoint()  # a loop of jumps might otherwise never let a cancellation in

        if cursor.phase == "before_model":
            if cancels is not None and cancels.swallowed():
                await turn.stop_if_cancelled()
            if turn.inbox is not None:
                for steered in await turn.inbox.take():
                    conversation.append(await screened(run, steered))
            if plan.before_model:
                await run_node_hooks(run, plan.before_model)
            if cursor.jump is None:
                cursor.phase = "model"
            else:
                has_jumped = _go(turn, agent, "model")

        if cursor.phase == "model":
            turn.calls.begin_round()
            if journal is not None:
                await turn.commit_on_entry()  # the input has now passed its guards
            if streamer is not None:
                await streamer.catch_up(run)
            messages, tools = conversation.make_valid(), turn.calls.tools.listed
            before = None if journal is None else turn.snapshot()
            request = ModelRequest(
                run, agent.model, messages, agent.system_prompt, tools, plan.output
            )
            try:
                try:
                    reply = await plan.call_model(request)
                except ContextOverflowError as overflow:
                    reply = await with_shorter_results(plan.call_model, request, overflow)
            except Pause:
                if before is not None:
                    turn.restore(before)
                raise
            except Exception as error:
                await _note_failed_call(turn, messages, error)
                raise
            _add_reply(run, reply)

        if cursor.phase == "after_model":
            if plan.after_model:
                jump, cursor.jump = cursor.jump, None  # a wrap hook's jump skips none of these
                try:
                    await run_node_hooks(run, plan.after_model)
                finally:
                    cursor.jump = cursor.jump or jump
            if streamer is not None:
                await streamer.after_model(run)
            following = "after_agent" if cursor.jump else _after_reply(turn, agent)
            if cursor.jump is None and following != "before_model":
                cursor.phase = following
            else:
                has_jumped |= _go(turn, agent, following)

        if cursor.phase == "tools":
            if cancels is None or cancels.swallowed():
                await turn.stop_if_cancelled()
            if journal is not None:
                await turn.commit_on_entry()
            has_jumped |= _go(turn, agent, await _tools(turn, agent))

        if cursor.phase == "after_agent":
            if plan.after_agent:
                conversation.make_valid()
                if journal is not None and "after_agent" not in plan.guarded:
                    await turn.commit_on_entry()
                await run_node_hooks(run, plan.after_agent)
            jump = cursor.jump
            if jump and jump != "end" and (jump != "tools" or open_calls(conversation.messages)):
                cursor.step += jump == "tools"  # its calls need positions of their own
                has_jumped |= _go(turn, agent, "done")
            else:
                conversation.make_valid()
                await turn.stop_if_cancelled()
                cursor.jump, cursor.phase = None, "done"

    if journal is not None:
        await turn.commit("done", release=not plan.wrap_agent)
    return result_of(turn)


def _add_reply(run: RunView, reply: AssistantMessage) -> None:
    turn = run.turn
    if turn.streamer is not None:
        # Copy the reply: the stream tracks replies by identity, and a cache or a script can
        # return the same object twice.
        reply = reply.replace()
    if reply.tool_calls:
        reply = with_distinct_ids(reply)
        turn.calls.note_withheld(reply.tool_calls)
    turn.conversation.append_reply(reply)
    run.may_pause, turn.cursor.replied, turn.cursor.phase = True, True, "after_model"


async def _note_failed_call(turn: Turn, sent: History, error: Exception) -> None:
    # The step will be repeated, so store nothing of it but plain state, and that only if no guard
    # in after_model has yet to see it.
    only_state = turn.conversation.messages is sent and turn.cursor.jump is None
    if only_state and "after_model" not in turn.plan.guarded:
        await _store_state(turn)
    if turn.journal is not None and isinstance(error, ContextOverflowError | BadRequestError):
        await note_unsent(turn, error)


async def _store_state(turn: Turn) -> None:
    """Store what hooks set around a call that failed."""
    if turn.journal is not None and turn.conversation.has_unsaved_values:
        with suppress(StoreError):  # the call's failure is the one to report
            await turn.commit("unfinished")


def _go(turn: Turn, agent: AgentSettings, default: Phase) -> bool:
    """Move to where the pending jump leads, or else to `default`. Return whether it was a jump."""
    cursor = turn.cursor
    is_jump = cursor.jump is not None
    phase = _take_jump(turn, default) if is_jump else default
    if phase == "before_model":
        if cursor.step >= agent.max_steps:
            raise StepLimitError(
                f"The run has not finished after {agent.max_steps} rounds. Raise max_steps, or "
                "look for a tool or a jump that keeps it going."
            )
        cursor.step += 1
    cursor.phase = phase
    return is_jump


def _take_jump(turn: Turn, default: Phase) -> Phase:
    jump, turn.cursor.jump = turn.cursor.jump, None
    calls = open_calls(turn.conversation.messages)
    if jump == "tools":
        return "tools" if calls else default
    if calls:
        close_calls(turn, calls)
    if jump and jump.startswith(TO_AGENT):
        handoff = Handoff(turn, jump.removeprefix(TO_AGENT))
        turn.cursor.phase, turn.cursor.jump = "before_model", jump
        raise handoff
    return "before_model" if jump == "model" else "after_agent"


def _after_reply(turn: Turn, agent: AgentSettings) -> Phase:
    if (reply := turn.conversation.last_reply) is None:
        return "after_agent"
    if reply.tool_calls:
        return "tools"
    if reply.finish_reason == "paused":
        return "before_model"
    if turn.plan.output is not None and stop_reason([reply]) is None:
        try:
            turn.plan.output.parse(reply)
        except ValueError as error:
            _count_correction(turn, agent, OutputError, str(error))
            correction = UserMessage(f"The answer was not accepted: {error}. Correct it.")
            turn.conversation.append([correction])
            return "before_model"
    return "after_agent"


async def _tools(turn: Turn, agent: AgentSettings) -> Phase:
    """Give each open call its result, and return the phase that follows."""
    __tracebackhide__ = True
    reply, output = turn.conversation.last_reply, turn.plan.output
    calls, records = open_calls(turn.conversation.messages), turn.calls.open_records()
    if reply is not None and _is_cut_off(reply):
        refuse_cut_off_calls(turn, calls)
        return "after_agent"
    answered = output is not None and take_answer(turn, calls, output)
    try:
        await run_calls(turn, calls, agent.max_parallel_tools)
    except Exception:
        await _store_state(turn)
        raise
    invalid = direct = None
    for position, call in calls.items():
        record = records[position]
        if record.invalid:
            invalid = record.result
        if direct is not False and (tool := turn.calls.find_tool(call.name)) is not None:
            direct = tool.return_direct and not record.outcome(call).is_error
    if invalid is None:
        turn.cursor.corrections = 0
    elif not answered and not direct:
        kind = OutputError if output and invalid.name == ANSWER_TOOL else ToolCallError
        _count_correction(turn, agent, kind, invalid.text)
    close_calls(turn, calls)
    return "after_agent" if answered or direct else "before_model"


def _is_cut_off(reply: AssistantMessage) -> bool:
    return reply.finish_reason == "length"


def _count_correction(
    turn: Turn, agent: AgentSettings, kind: type[Exception], problem: str
) -> None:
    cursor = turn.cursor
    if cursor.corrections >= agent.max_corrections:
        error = kind(
            f"The model was corrected {cursor.corrections} times in a row and is still wrong. Use "
            f"a stronger model or clearer descriptions, or raise max_corrections. Last: {problem}"
        )
        if isinstance(error, OutputError):
            error.reply = attempted_answer(turn.conversation.messages)
        raise error
    cursor.corrections += 1
