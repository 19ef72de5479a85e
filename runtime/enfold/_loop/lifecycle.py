"""The outside of the loop: starting a run, resuming one, and the `wrap_agent` hooks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from .._api.driver import compose
from .._api.requests import AgentRequest
from .._api.run import Run
from .._journal.format import Entry, Position
from .._journal.journal import hold, not_found
from .._run.pauses import Pause, checked_answers, stored_answer
from .._run.turn import Turn
from .._values.history import open_calls
from .._values.state import NOTHING
from ..errors import MiddlewareError, ResumeError, StateError, ThreadBusyError, ThreadPausedError
from ..messages import NO_USAGE, Message
from .loop import check_no_guard_is_left, loop, make_valid, screened
from .result import Result, result_of
from .tool_round import close_calls
from .unsent import without_unsent


def start(
    run: Run, messages: list[Message], state: Mapping[str, Any] | None, discard_pause: bool
) -> Awaitable[Result]:
    if run._turn.thread_id is None:
        return _begin(run, messages, state)

    async def new_turn() -> Result:
        turn = run._turn
        assert turn.journal is not None
        if not discard_pause and (waiting := turn.journal.saved.interrupts()):
            raise ThreadPausedError(
                f"Thread {turn.thread_id!r} is waiting on {len(waiting)} answer(s). Call "
                "agent.resume, or pass discard_pause=True to drop the question."
            )
        _abandon(turn)
        if unsent := turn.journal.saved.at.unsent:
            turn.replace_history(without_unsent(turn.messages, unsent))
        turn.run_id, turn.usage, turn.number = "", NO_USAGE, turn.number + 1
        turn.step, turn.corrections, turn.replied, turn.shadowed = 0, 0, False, ()
        turn.withheld = ()
        return await _begin(run, messages, state)

    return _on_thread(run, new_turn)


def resume(run: Run, answers: Mapping[str, Any] | None) -> Awaitable[Result]:
    async def go_on() -> Result:
        turn = run._turn
        journal = turn.journal
        assert journal is not None
        if not journal.lease.seq:
            raise not_found(journal.lease.thread_id)
        saved = journal.saved
        if turn.hook and turn.hook not in getattr(turn.plan, turn.phase):
            raise ResumeError(
                f"The run paused in {turn.phase} of {turn.hook.rpartition('#')[0]}, which it no "
                "longer has. Resume with the middleware that it had when it paused."
            )
        checked = {} if answers is None else checked_answers(answers, saved.interrupts())
        if not checked and saved.at.waiting and saved.interrupts():
            return await _past_guards(run, result_of(turn, saved.interrupts()))
        if turn.phase == "done":
            return await _past_guards(run, result_of(turn))
        _check_controls(turn, saved.at)
        if checked:
            stored = {id: await stored_answer(answer, run) for id, answer in checked.items()}
            await journal.write(Entry(answers=stored), "unfinished")
        result = await _through_hooks(run)
        if turn.refusal is not None:
            raise turn.refusal
        return result

    return _on_thread(run, go_on)


def _check_controls(turn: Turn, at: Position) -> None:
    """Refuse to go on with fewer restrictions than the run had."""
    advice = "Nothing was changed. To give the run up, send a new message with discard_pause=True."
    if missing := Counter(at.controls) - Counter(turn.plan.controls):
        raise ResumeError(
            f"The run had {', '.join(missing)}, and this resume does not. Pass the same "
            f"middleware again, as with resume(..., middleware=[...]). {advice}"
        )
    if at.controls and at.context and not turn.has_context:
        raise ResumeError(
            f"The run had a context, by which {', '.join(dict.fromkeys(at.controls))} may decide, "
            f"and this resume has none. Pass it again, as with resume(..., context=...). {advice}"
        )


async def _past_guards(run: Run, stored: Result) -> Result:
    """Nothing is left to run, but the caller must get the result as the guards would give it."""

    async def recall(request: AgentRequest) -> Result:
        return stored

    run._inner_ran = True  # so these hooks cannot pause
    guards = [hook for hook in run._turn.plan.hooks["wrap_agent"] if hook.owner.guard]
    result: Result = await compose(guards, recall)(AgentRequest(run, []))
    return result


async def _on_thread(run: Run, body: Callable[[], Awaitable[Result]]) -> Result:
    __tracebackhide__ = True
    turn = run._turn
    assert turn.agent is not None
    assert turn.thread_id is not None
    store, outer = turn.agent.store, run.parent
    while outer is not None:
        if outer.thread_id == turn.thread_id and outer.agent and outer.agent.store is store:
            raise ThreadBusyError(
                f"A run on thread {turn.thread_id!r} started another on the same thread, and each "
                "would wait for the other. Give the inner run its own thread id, or none."
            )
        outer = outer.parent
    async with hold(store, turn.thread_id) as journal:
        turn.load(journal)
        return await body()


def _abandon(turn: Turn) -> None:
    """Give up what was under way. Its calls get the outcomes that are known."""
    if turn.phase in ("after_model", "tools") and (calls := open_calls(turn.messages)):
        close_calls(turn, calls)
    turn.phase, turn.hook, turn.jump, turn.calls = "start", "", None, NOTHING


def _begin(run: Run, messages: list[Message], state: Mapping[str, Any] | None) -> Awaitable[Result]:
    turn = run._turn
    if state:
        if not state.keys().isdisjoint(("messages", "append", "jump_to")):
            raise StateError("`state` sets ordinary keys only. Pass messages as the input.")
        turn.update(state)
    if turn.plan.transform_input:
        return _screen_first(run, messages)
    turn.input = messages
    return _through_hooks(run)


async def _screen_first(run: Run, messages: list[Message]) -> Result:
    run._turn.input = await screened(run, messages)
    return await _through_hooks(run)


def _through_hooks(run: Run) -> Awaitable[Result]:
    call_agent = run._turn.plan.call_agent
    return _play(run) if call_agent is None else _wrapped(run, call_agent)


async def _wrapped(run: Run, call_agent: Callable[[AgentRequest], Awaitable[Result]]) -> Result:
    __tracebackhide__ = True
    turn = run._turn
    before, jump = (turn.messages, turn.values, turn.stored_state), turn.jump
    try:
        result = await call_agent(AgentRequest(run, [*turn.input]))
    except Pause as pause:
        turn.restore(*before, jump)
        check_no_guard_is_left(turn, ())
        return await _paused(turn, pause)
    if turn.settled is None:  # a hook answered by itself, which is not recorded
        return result.replace(thread_id=turn.thread_id)
    if turn.state is not turn.settled.state and turn.settled.status != "paused":
        make_valid(turn)  # a finished thread is trusted when it is loaded
        if turn.journal is not None and turn.phase == "done":
            await turn.commit("done", release=True)
        if result.state is turn.settled.state:
            result = result.replace(state=turn.state)
        if result.messages is turn.settled.messages:
            result = result.replace(messages=[*turn.messages])
    return result if result.usage is not turn.settled.usage else result.replace(usage=turn.usage)


async def call_loop(request: AgentRequest) -> Result:
    """Innermost in `wrap_agent`. Called again, it goes on after an error or else starts over."""
    __tracebackhide__ = True
    run = request.run
    turn = run._turn
    if turn.looping:
        raise MiddlewareError("A wrap_agent hook called its handler twice at once. Take turns.")
    if turn.cancels is not None:
        turn.cancels = turn.cancels.of_current_task()
    messages = [*request.messages]
    if turn.attempt is None:
        turn.attempt = turn.messages, messages
    elif messages != turn.attempt[1] or turn.phase == "done":
        _abandon(turn)
        if turn.attempt[1]:
            turn.replace_history(turn.attempt[0])
        turn.attempt = turn.attempt[0], messages
    elif turn.journal is not None:
        await turn.journal.flush(turn.usage)
    if turn.phase == "start":
        turn.input = messages
    run._inner_ran, run._asker, outer = False, None, run._asker
    turn.looping = True
    try:
        turn.settled = await _play(run)
    finally:
        run._inner_ran, run._asker, turn.looping = True, outer, False
    return turn.settled


def _play(run: Run) -> Awaitable[Result]:
    return loop(run) if run._turn.journal is None else _until_paused(run)


async def _until_paused(run: Run) -> Result:
    __tracebackhide__ = True
    try:
        return await loop(run)
    except Pause as pause:
        return await _paused(run._turn, pause)


async def _paused(turn: Turn, pause: Pause) -> Result:
    if turn.journal is None:  # it comes from the `run` of an outer run, which it goes on to
        raise pause
    await turn.commit("paused", pause.interrupts, release=turn.plan.call_agent is None)
    return result_of(turn, turn.journal.saved.interrupts())
