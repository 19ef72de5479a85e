"""The two ways into the loop: starting a turn, and resuming one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Sequence

from .._journal.format import Entry, Position, Saved
from .._journal.journal import Journal, not_found
from .._journal.reading import read_saved
from .._run.answers import new_answers
from .._run.plan import SPECIALIST
from .._run.turn import Turn
from .._run.view import RunView
from .._values.files import check_input, has_files
from .._values.history import check_new_ids
from .._values.state import SPECIAL_KEYS
from ..errors import ResumeError, StateError, ThreadPausedError
from ..messages import Message
from .agent_hooks import AgentHooks, past_guards
from .handoff import begin_with_holder, check_holder
from .loop import until_paused
from .node_hooks import screened
from .result import Result, result_of
from .tool_round import abandon_calls
from .unsent import without_unsent


def start(run: RunView, *, is_past_pause: bool = False) -> Awaitable[Result]:
    """Run a new turn on the spec's messages."""
    turn, spec = run.turn, run.turn.spec
    if turn.journal is not None:
        if not (spec.discard_pause or is_past_pause) and turn.journal.saved.interrupts():
            return _start_unless_paused(run, turn.journal)
        _leave_last_turn(turn, turn.journal.saved)
    if spec.state:
        if turn.plan.team is not None and SPECIALIST in spec.state:
            raise StateError(
                f"`state` cannot set {SPECIALIST!r}. To choose the agent, return "
                '{"jump_to": "agent:NAME"} from a before_agent hook.'
            )
        if not spec.state.keys().isdisjoint(SPECIAL_KEYS):
            raise StateError("`state` sets ordinary keys only. Pass messages as the input.")
        turn.update(spec.state)
    if turn.plan.transform_input:
        return _screen_and_start(run)
    return _begin(run, spec.messages)


async def _start_unless_paused(run: RunView, journal: Journal) -> Result:
    if await journal.status() == "paused":
        raise ThreadPausedError(
            f"Thread {run.thread_id!r} is waiting on {len(journal.saved.interrupts())} answer(s). "
            "Call agent.resume, or pass discard_pause=True to drop the question."
        )
    return await start(run, is_past_pause=True)


def _leave_last_turn(turn: Turn, saved: Saved) -> None:
    abandon_calls(turn)
    if saved.at.unsent:
        turn.conversation.replace_history(
            without_unsent(turn.conversation.messages, saved.at.unsent)
        )
    turn.begin_next()
    if turn.plan.team is not None:
        begin_with_holder(turn)


async def _screen_and_start(run: RunView) -> Result:
    return await _begin(run, await screened(run, run.turn.spec))


def _begin(run: RunView, messages: Sequence[Message]) -> Awaitable[Result]:
    """Take the input, unless it has a file or an id that must be refused."""
    turn = run.turn
    if has_files(messages) and (agent := turn.plan.agent) is not None:
        check_input(messages, agent.model.supports_file)
    if turn.journal is not None:
        check_new_ids(messages, turn.conversation.messages)
    turn.cursor.give_input(messages)
    return _through_hooks(run)


async def resume(run: RunView) -> Result:
    """Go on with the thread's last turn. Nothing is written until the resume has been accepted."""
    __tracebackhide__ = True
    turn, journal, answers = run.turn, run.turn.journal, run.turn.spec.answers
    assert journal is not None
    if not journal.lease.seq:
        raise not_found(journal.lease.thread_id)
    saved = journal.saved
    if turn.spec.timer not in ("", saved.timer):
        raise ResumeError("The pause that this timer was to end is over, so it resumed nothing.")
    if turn.cursor.agents:
        check_holder(turn)
    settled = await new_answers(run, saved)
    if answers and not any(one.question.id in answers for one in settled):
        number = max(saved.settled[id].turn for id in answers)
        if number != turn.number or saved.cancelled:
            return await _earlier_result(run, number)
    _check_paused_hook(turn)
    if not settled and saved.at.waiting and saved.interrupts():
        return await past_guards(run, result_of(turn, saved.interrupts()))
    if turn.cursor.phase == "done":
        return await past_guards(run, result_of(turn))
    _check_controls(turn, saved.at)
    if settled or saved.cancelled:
        turn.note_expired({one.question.id for one in settled if one.expired})
        entry = Entry(answers={one.question.id: one.value for one in settled}, settled=settled)
        entry.cancelled = False if saved.cancelled else None
        await journal.write(entry, "unfinished")
    return await _through_hooks(run)


async def _earlier_result(run: RunView, number: int) -> Result:
    """For an answer that is repeated after the thread has moved on, or its run was cancelled."""
    turn, journal = run.turn, run.turn.journal
    assert journal is not None
    if number == turn.number:
        if waiting := journal.saved.interrupts():
            return await past_guards(run, result_of(turn, waiting))
        raise ResumeError(
            "That answer is recorded, and the run was cancelled after it. To go on all the same, "
            "resume with no answer."
        )
    saved = await read_saved(journal.store, journal.lease.thread_id, turn=number)
    if saved is None or (saved.at.turn, saved.at.phase) != (number, "done"):
        raise ResumeError(
            "That answer is recorded, and the thread has moved on. Its turn was given up, or its "
            "result is no longer kept. Read the thread's history."
        )
    turn.recall(saved)
    return await past_guards(run, result_of(turn))


def _check_paused_hook(turn: Turn) -> None:
    phase, label = turn.cursor.phase, turn.cursor.hook
    if label and label not in getattr(turn.plan, phase):
        raise ResumeError(
            f"The run paused in {phase} of {label.rpartition('#')[0]}, which it no longer has. "
            "Resume with the middleware that it had when it paused."
        )


def _check_controls(turn: Turn, at: Position) -> None:
    """Refuse to go on with fewer restrictions than the run had."""
    advice = "Nothing was changed. To give the run up, send a new message with discard_pause=True."
    if missing := Counter(at.controls) - Counter(turn.plan.controls):
        raise ResumeError(
            f"The run had {', '.join(missing)}, and this resume does not. Pass the same "
            f"middleware again, as with resume(..., middleware=[...]). {advice}"
        )
    if at.controls and at.context and turn.spec.context is None:
        raise ResumeError(
            f"The run had a context, by which {', '.join(dict.fromkeys(at.controls))} may decide, "
            f"and this resume has none. Pass it again, as with resume(..., context=...). {advice}"
        )


def _through_hooks(run: RunView) -> Awaitable[Result]:
    return AgentHooks(run).call() if run.turn.plan.wrap_agent else until_paused(run)
