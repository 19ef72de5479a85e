"""Storing how a turn ended, and making a result or an error of that again in any process."""

from __future__ import annotations

import builtins
from collections.abc import Iterator
from typing import Any

import msgspec

from .._api.requests import RunResult
from .._journal.format import Saved
from .._journal.mail import Outcome, StoredError, encode
from .._journal.reading import read_saved
from .._launch.runner import Runnable
from .._run.plan import Plan
from .._run.questions import as_given, stored_answer
from .._run.spec import RunSpec
from .._run.view import RunView
from .._values.schema import plain
from .._values.state import History, State
from ..errors import EnfoldError, OutputError
from ..events import Interrupt
from ..messages import AssistantMessage
from ._aside import aside, has_redactors, show_thread
from ._errors import TurnFailedError

_LONGEST_TEXT = 2000
_PLAIN = (str, int, float, bool, type(None))


async def stored_result(run: RunView, result: RunResult[Any], since: str) -> bytes:
    output = result.output
    try:
        if type(output) is not str:
            output = msgspec.json.decode(msgspec.json.encode(output, enc_hook=_dump_model))
        answer: Any = [output, plain(result.interrupts) if result.interrupts else []]
        if has_redactors(run.turn.plan):
            answer = await stored_answer(answer, run)
        messages = run.turn.conversation.messages
        last = (messages[-1].id or "") if messages else ""
        status, usage, reason = result.status, result.usage, result.stop_reason
        number = run.turn.number
        return encode(Outcome(None, status, answer, usage, reason, number, since, last, run.caller))
    except (TypeError, ValueError):
        problem = f"The turn has ended, but its output, a {type(output).__name__}, is not JSON."
        return stored_error(OutputError(f"{problem} Read the thread's history."))


def _dump_model(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True, round_trip=True)
    return plain(value)


def stored_error(error: Exception, plan: Plan | None = None) -> bytes:
    """No guard has seen the text of an error that is not enfold's, so guards keep it out."""
    kinds = [kind.__name__ for kind in type(error).__mro__ if issubclass(kind, Exception)]
    is_own = type(error).__module__.partition(".")[0] in ("enfold", "enfold_middleware")
    if plan is not None and any(one.guarded for one in plan.everyone) and not is_own:
        text = "Its text is not stored, as guards have not seen it. The process that ran it has it."
    else:
        text = str(error)[:_LONGEST_TEXT].encode(errors="replace").decode()
    fields = {
        name: value
        for name, value in (vars(error) if isinstance(error, EnfoldError) else {}).items()
        if isinstance(value, _PLAIN) or name == "categories"
    }
    return encode(Outcome(StoredError(kinds, text, fields)))


def error_of(stored: StoredError) -> Exception:
    """An error of the same class, if that is enfold's or a built-in one. Nothing is imported."""
    known = {kind.__name__: kind for kind in _family(EnfoldError)}
    name = stored.kinds[0]
    if kind := next(filter(None, map(known.get, stored.kinds)), None):
        error = kind.__new__(kind)
        error.args = (stored.text,)
        vars(error).update(
            {k: tuple(v) if type(v) is list else v for k, v in stored.fields.items()}
        )
        return error
    built_in = getattr(builtins, name, None)
    if isinstance(built_in, type) and issubclass(built_in, Exception):
        try:
            return built_in(stored.text)
        except TypeError:  # It needs more arguments, as UnicodeDecodeError does.
            pass
    return TurnFailedError(f"The turn failed with {name}: {stored.text}")


def _family(kind: type[Exception]) -> Iterator[type[Exception]]:
    for child in kind.__subclasses__():
        yield from _family(child)
    yield kind


async def thread_after(agent: Runnable, thread_id: str, outcome: Outcome) -> Saved:
    """The thread as the turn left it, as far as the store still has that."""
    saved = await read_saved(agent.store, thread_id, turn=outcome.turn) or Saved()
    ids = [message.id for message in saved.messages]
    if outcome.last in ids[:-1]:  # It had paused, and has been resumed since.
        saved.messages, saved.calls = saved.messages[: ids.index(outcome.last) + 1], {}
    return saved


async def result_of(
    agent: Runnable, spec: RunSpec, outcome: Outcome, saved: Saved
) -> RunResult[Any]:
    async def work(run: RunView) -> RunResult[Any]:
        show_thread(run, saved)
        if not isinstance(answer := as_given(outcome.answer, run), list):
            raise TurnFailedError(
                "The turn has ended, but a guard that these actors lack has sealed its output."
            )
        output, asked = answer
        if (schema := run.turn.plan.output) is not None and outcome.status != "paused":
            output = schema.parse(AssistantMessage(encode(output).decode()))
        state = State(run.turn.conversation.values, messages=History(saved.messages))
        interrupts = msgspec.convert(asked, list[Interrupt])
        return RunResult(
            output,
            [*saved.messages],
            state,
            outcome.usage,
            outcome.status,
            interrupts,
            spec.thread_id,
            outcome.stop_reason,
        )

    return await aside(agent, spec, work)
