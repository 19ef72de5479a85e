"""The loop: hooks, the model, tools, and again.

`turn.phase` always names what comes next, so a run can stop anywhere and be taken up there.
"""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from .._api.middleware import Hook
from .._api.output import ANSWER_TOOL
from .._api.requests import ModelRequest
from .._api.run import Run
from .._journal.format import CallRecord, Phase
from .._run.pauses import Pause
from .._run.turn import Turn
from .._support.concurrency import reraise, unwrap
from .._values.history import (
    CUT_OFF,
    error_result,
    is_valid,
    open_calls,
    repaired,
    with_distinct_ids,
)
from .._values.input import to_messages
from .._values.state import History
from ..errors import (
    ContextOverflowError,
    MiddlewareError,
    OutputError,
    StateError,
    StepLimitError,
    StoreError,
    ToolCallError,
)
from ..messages import AssistantMessage, Message, ToolCall, UserMessage
from .result import Result, result_of, stop_reason
from .tool_round import close_calls, run_calls, take_answer
from .unsent import note_unsent

if TYPE_CHECKING:
    from ..agent import Agent


async def loop(run: Run) -> Result:
    """Go on until the run is done. A `Pause` or an error leaves `turn.phase` where it arose."""
    __tracebackhide__ = True
    turn = run._turn
    agent, plan, journal, cancels = turn.agent, turn.plan, turn.journal, turn.cancels
    assert agent is not None

    if turn.phase == "start":
        turn.append(turn.input)
        turn.phase, turn.input, turn.new_messages = "before_agent", (), len(turn.input)

    if turn.phase == "before_agent":
        if plan.before_agent:
            await _nodes(run, plan.before_agent)
        if turn.jump == "end" or (turn.jump == "tools" and _pending(turn)):
            turn.phase = "before_model"  # with the jump pending, only its guards run
        else:
            _go(turn, agent, "before_model")

    while turn.phase != "done":
        if turn.jumped:
            turn.jumped = False
            await checkpoint()  # a loop of jumps might otherwise never let a cancellation in

        if turn.phase == "before_model":
            if cancels is not None and cancels.swallowed():
                await _stop_if_cancelled(turn)
            if turn.inbox is not None and (steered := turn.inbox()):
                turn.append(await screened(run, steered))
            if plan.before_model:
                await _nodes(run, plan.before_model)
            if turn.jump is None:
                turn.phase = "model"
            else:
                _go(turn, agent, "model")

        if turn.phase == "model":
            turn.offered, turn.withheld = turn.tools.listed, ()
            if journal is not None:
                turn.shadowed = ()
                await turn.arrive()  # the input has now passed its guards
            if turn.narrator is not None:
                await turn.narrator.catch_up(run)
            messages, values, stored = make_valid(turn), turn.values, turn.stored_state
            request = ModelRequest(
                run, agent.model, messages, agent.system_prompt, turn.tools.listed, agent._output
            )
            try:
                reply = await plan.call_model(request)
            except Pause:
                turn.restore(messages, values, stored, None)
                raise
            except Exception as error:
                # The step will be repeated, and no guard in after_model has seen what it left.
                only_state = turn.messages is messages and turn.jump is None
                if only_state and "after_model" not in plan.guarded:
                    await _keep_state(turn)
                if journal is not None and isinstance(error, ContextOverflowError):
                    await note_unsent(turn)
                raise
            run._inner_ran, turn.replied = False, True
            if turn.narrator is not None:
                reply = reply.replace()  # it tells replies apart by identity, and one may recur
            if reply.tool_calls:
                reply = with_distinct_ids(reply)
                turn.note_withheld(reply.tool_calls)
            elif turn.valid == len(turn.messages):
                turn.valid += 1
            turn.append((reply,))
            turn.phase = "after_model"

        if turn.phase == "after_model":
            if plan.after_model:
                jump, turn.jump = turn.jump, None  # a wrap hook's jump skips none of these
                try:
                    await _nodes(run, plan.after_model)
                finally:
                    turn.jump = turn.jump or jump
            if turn.narrator is not None:
                await turn.narrator.after_model(run)
            _go(turn, agent, "after_agent" if turn.jump else _after_reply(turn, agent))

        if turn.phase == "tools":
            if cancels is None or cancels.swallowed():
                await _stop_if_cancelled(turn)
            if journal is not None:
                await turn.arrive()
            await _tools(turn, agent)

        if turn.phase == "after_agent":
            if plan.after_agent:
                make_valid(turn)
                if journal is not None and "after_agent" not in plan.guarded:
                    await turn.arrive()
                await _nodes(run, plan.after_agent)
            if turn.jump == "model" or (turn.jump == "tools" and _pending(turn)):
                turn.step += turn.jump == "tools"  # its calls need positions of their own
                _go(turn, agent, "done")
            else:
                make_valid(turn)
                await _stop_if_cancelled(turn)
                turn.jump, turn.phase = None, "done"

    if journal is not None:
        await turn.commit("done", release=plan.call_agent is None)
    return result_of(turn)


async def _keep_state(turn: Turn) -> None:
    """Store what hooks set around a call that failed, such as the count of a limit."""
    if turn.journal is not None and turn.stored_state:
        with suppress(StoreError):  # the call's failure is the one to report
            await turn.commit("unfinished")


def _stop_if_cancelled(turn: Turn) -> Awaitable[None]:
    """A hook or a tool may have swallowed a cancellation."""
    return checkpoint_if_cancelled() if turn.cancels is None else turn.cancels.check()


def _go(turn: Turn, agent: Agent[Any], default: Phase) -> None:
    """Move to where the pending jump leads, or else to `default`."""
    phase = default if turn.jump is None else _take_jump(turn, default)
    if phase == "before_model":
        if turn.step >= agent.max_steps:
            raise StepLimitError(
                f"The run has not finished after {agent.max_steps} rounds. Raise max_steps, or "
                "look for a tool or a jump that keeps it going."
            )
        turn.step += 1
    turn.phase = phase


def _take_jump(turn: Turn, default: Phase) -> Phase:
    jump, turn.jump, turn.jumped = turn.jump, None, True
    calls = _pending(turn)
    if jump == "tools":
        return "tools" if calls else default
    if calls:
        close_calls(turn, calls)
    return "before_model" if jump == "model" else "after_agent"


def _pending(turn: Turn) -> Mapping[int, ToolCall]:
    return open_calls(turn.messages)


def _after_reply(turn: Turn, agent: Agent[Any]) -> Phase:
    reply = turn.messages[-1] if turn.messages else None
    if not isinstance(reply, AssistantMessage):  # a hook has added or removed messages
        reply = next((m for m in reversed(turn.messages) if isinstance(m, AssistantMessage)), None)
        if reply is None:
            return "after_agent"
    if reply.tool_calls:
        return "tools"
    if reply.finish_reason == "paused":
        return "before_model"
    if agent._output is not None and stop_reason([reply]) is None:
        try:
            agent._output.parse(reply)
        except ValueError as error:
            _count_correction(turn, agent, OutputError, str(error))
            turn.append([UserMessage(f"The answer was not accepted: {error}. Correct it.")])
            return "before_model"
    return "after_agent"


async def _tools(turn: Turn, agent: Agent[Any]) -> None:
    __tracebackhide__ = True
    calls, turn.calls = open_calls(turn.messages), turn.calls or {}
    if _is_cut_off(turn.messages):
        # Arguments may be missing from any call, and the calls that were to follow are.
        turn.calls = {n: CallRecord(result=error_result(c, CUT_OFF)) for n, c in calls.items()}
        close_calls(turn, calls)
        _go(turn, agent, "after_agent")
        return
    answered = agent._output is not None and take_answer(turn, calls, agent._output)
    try:
        await run_calls(turn, calls, agent.max_parallel_tools)
    except Exception:
        await _keep_state(turn)
        raise
    invalid = direct = None
    for position, call in calls.items():
        record = turn.calls[position]
        if record.invalid:
            invalid = record.result
        if (tool := turn.find_tool(call.name)) is not None and direct is not False:
            direct = tool.return_direct and not record.outcome(call).is_error
    if invalid is None:
        turn.corrections = 0
    elif not answered and not direct:
        kind = OutputError if agent._output and invalid.name == ANSWER_TOOL else ToolCallError
        _count_correction(turn, agent, kind, invalid.text)
    close_calls(turn, calls)
    _go(turn, agent, "after_agent" if answered or direct else "before_model")


def _is_cut_off(messages: Sequence[Message]) -> bool:
    for message in reversed(messages):
        if isinstance(message, AssistantMessage):
            return message.finish_reason == "length"
    return False


def _count_correction(turn: Turn, agent: Agent[Any], kind: type[Exception], problem: str) -> None:
    if turn.corrections >= agent.max_corrections:
        raise kind(
            f"The model was corrected {turn.corrections} times in a row and is still wrong. Use a "
            f"stronger model or clearer descriptions, or raise max_corrections. Last: {problem}"
        )
    turn.corrections += 1


def make_valid(turn: Turn) -> History:
    """The history, repaired if need be. Only what is not yet known to be valid is checked."""
    if turn.valid != len(turn.messages):
        if not is_valid(turn.messages, turn.valid):
            turn.replace_history(repaired(turn.messages))
        turn.valid = len(turn.messages)
    return turn.messages


async def _nodes(run: Run, hooks: Mapping[str, Hook]) -> None:
    """Run the node hooks of a phase. A jump skips those that are left, except for guards."""
    __tracebackhide__ = True
    turn = run._turn
    remaining = iter(hooks.items())
    if turn.hook in hooks:  # take up the phase at the hook that paused
        remaining = iter([*hooks.items()][[*hooks].index(turn.hook) :])
    for turn.hook, hook in remaining:
        if turn.jump is not None and not hook.owner.guard:
            continue
        state, values, stored, jump = turn.state, turn.values, turn.stored_state, turn.jump
        try:
            changes = hook.function(state, run)
            if changes is not None and type(changes) is not dict and inspect.isawaitable(changes):
                changes = await changes
        except (Pause, BaseExceptionGroup) as raised:
            if isinstance(error := unwrap(raised), Pause):
                turn.restore(state["messages"], values, stored, jump)
                check_no_guard_is_left(turn, [later for _, later in remaining])
            reraise(error)
        if changes is not None and changes is not state:
            _apply(turn, hook, changes)
    turn.hook = ""


def _apply(turn: Turn, hook: Hook, changes: Any) -> None:
    if not isinstance(changes, Mapping):
        raise MiddlewareError(
            f"{hook} returned {type(changes).__name__}. Return None or a dict of state keys; "
            'the key "append" adds messages.'
        )
    if changes is turn.state:
        return
    try:
        turn.update(changes, by_guard=hook.owner.guard)
    except StateError as error:
        raise UpdateError(f"{hook}: {error}") from None


class UpdateError(MiddlewareError, StateError):
    """A node hook returned an update that was refused."""


def check_no_guard_is_left(turn: Turn, later: Sequence[Hook]) -> None:
    """A pause stores the history, so it must not come before a guard has seen it."""
    ahead = {"start": ("before_agent", "before_model"), "before_agent": ("before_model",)}
    hooks = [*later, *(h for name in ahead.get(turn.phase, ()) for h in turn.plan.hooks[name])]
    if guard := next((hook for hook in hooks if hook.owner.guard), None):
        raise MiddlewareError(
            f"A hook paused the run before the guard {guard} had run, which would store what the "
            "guard removes. Reorder the middleware so that the guard runs first."
        )


async def screened(run: Run, messages: Sequence[Message]) -> list[Message]:
    """New input, after the `transform_input` hooks."""
    messages = [*messages]
    run._inner_ran = True  # input cannot wait in the store, so these hooks cannot pause
    for hook in run._turn.plan.transform_input:
        changed = hook.function(messages, run)
        if inspect.isawaitable(changed):
            changed = await changed
        if changed is not None:
            messages = to_messages(changed)
    run._inner_ran = False
    return messages
