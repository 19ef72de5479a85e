"""A message passes the input guards when it is sent, because mail is stored before its turn.

A hook that used only the messages is then done with. One that used the run, to read the state or
to keep something for later, runs again in the turn.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from .._api.middleware import Hook
from .._api.run import CURRENT
from .._journal.format import Saved
from .._journal.mail import Body
from .._journal.reading import read_saved
from .._launch.runner import Runnable
from .._loop.handoff import begin_with_holder
from .._loop.node_hooks import run_node_hooks, screening_label
from .._run.plan import Plan
from .._run.questions import as_given, redactors, stored_answer
from .._run.spec import RunSpec
from .._run.view import RunView
from .._support.concurrency import reraise, unwrap
from .._values.input import to_messages
from .._values.schema import plain
from .._values.state import State
from .._values.swapping import swapped
from ..errors import ResumeError
from ..messages import File, Message
from ._aside import aside, has_redactors, show_thread

_BEFORE_FIRST_COMMIT = ("before_agent", "before_model")


class _Abort(BaseException):
    """Ends a hook early. It is no `Exception`, so that the hook does not handle it."""


class _WatchedRun(RunView):
    """Notes whether a hook uses the run. The thread is read only for a hook that needs it."""

    was_used = has_thread = may_pause = False

    def _use(self) -> None:
        self.was_used = True
        if not self.has_thread:
            raise _Abort

    @property
    def state(self) -> State:
        self._use()
        return super().state

    @property
    def locals(self) -> dict[Any, Any]:
        self.was_used = True
        return super().locals

    def update(self, changes: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        self._use()
        super().update(changes, **more)

    def keep(self, changes: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        self._use()
        super().keep(changes, **more)

    async def read_thread(self) -> None:
        assert self.agent is not None and self.thread_id is not None
        if self.turn.journal is None:
            show_thread(self, await read_saved(self.agent.store, self.thread_id) or Saved())
            self.turn.begin_next()
            if self.turn.plan.team is not None:
                begin_with_holder(self.turn)
            self.turn.update(self.turn.spec.state or {})
        self.has_thread = True


async def screen(agent: Runnable, plan: Plan, spec: RunSpec, body: Body) -> RunSpec:
    """Fill in what `body` may store of the input. Return the spec for a turn in this process."""
    body.messages = [*spec.messages]
    if spec.answers is not None:
        try:
            body.answers = plain(spec.answers)
        except (TypeError, ValueError) as error:
            raise ResumeError(f"An answer must be storable as JSON: {error}.") from None
    if spec.messages and any(
        one.transform_input or not one.guarded.isdisjoint(_BEFORE_FIRST_COMMIT)
        for one in plan.everyone
    ):
        return await aside(agent, spec, lambda run: _screen_messages(_watch(run), body))
    if spec.answers and has_redactors(plan):
        await aside(agent, spec, lambda run: _seal_answers(_watch(run), body))
    return spec


def _watch(run: RunView) -> _WatchedRun:
    CURRENT.set(watched := _WatchedRun(run.turn))
    return watched


async def _seal_answers(run: _WatchedRun, body: Body) -> None:
    await run.read_thread()
    body.answers = await stored_answer(body.answers, run)


async def _screen_messages(run: _WatchedRun, body: Body) -> RunSpec:
    if run.turn.plan.team is not None:
        await run.read_thread()  # The guards are those of the agent that has the thread.
        run.has_thread = False  # Other hooks that need the thread still wait for the turn.
    spec, hooks = run.turn.spec, run.turn.plan.transform_input
    done: dict[str, Hook] = {}
    for number, hook in enumerate(hooks):
        run.was_used = False
        changed = await _transformed(run, hook, body.messages)
        if changed is None and hook.owner.guard:
            await run.read_thread()
            changed = await _transformed(run, hook, body.messages)
        if changed is not None:
            body.messages = changed
        if not run.was_used:
            done[screening_label(run, number, hook)] = hook
    body.screened, transformed = tuple(done), body.messages
    body.messages = await _past_later_guards(run, transformed)
    if hidden := {k: v for one in redactors(run) for k, v in one.values(run).items()}:
        await run.read_thread()
        body.hidden = await stored_answer(hidden, run)
    if len(done) == len(hooks):
        return spec.replace(messages=transformed, screened=body.screened)
    if transformed != [*spec.messages]:
        return spec
    return spec.replace(screened=tuple(key for key, hook in done.items() if hook.owner.guard))


async def _transformed(run: RunView, hook: Hook, messages: list[Message]) -> list[Message] | None:
    """None if the hook needs the thread."""
    try:
        changed = hook.function([*messages], run)
        if inspect.isawaitable(changed):
            changed = await changed
    except (_Abort, BaseExceptionGroup) as raised:
        if isinstance(error := unwrap(raised), _Abort):
            return None
        reraise(error)
    return messages if changed is None else to_messages(changed)


async def _past_later_guards(run: _WatchedRun, messages: list[Message]) -> list[Message]:
    """A guard with no `transform_input` may clean the input in an early node hook."""
    early = {id(hook.owner) for hook in run.hooks["transform_input"]}
    hooks = [hook for kind in _BEFORE_FIRST_COMMIT for hook in run.hooks[kind]]
    if not (guards := [one for one in hooks if one.owner.guard and id(one.owner) not in early]):
        return messages
    await run.read_thread()
    run.turn.conversation.replace_history(messages)
    await run_node_hooks(run, {str(number): hook for number, hook in enumerate(guards)})
    # What a guard has added here, it adds again in the turn.
    kept = run.turn.conversation.messages[: len(messages)]
    return [*kept] or [one.replace(content="") for one in messages]


async def unseal(agent: Runnable, spec: RunSpec, body: Body, saved: Saved) -> RunSpec:
    """The spec with the values that the body has sealed, for a turn in any process."""

    async def work(run: RunView) -> RunSpec:
        show_thread(run, saved)
        if body.hidden is None:
            return spec.replace(answers=as_given(body.answers, run))
        return spec.replace(messages=_with_values(body.messages, as_given(body.hidden, run)))

    is_sealed = body.hidden is not None or body.answers
    return await aside(agent, spec, work) if is_sealed else spec


def _with_values(messages: Sequence[Message], values: Mapping[str, str]) -> list[Message]:
    def restored(part: Any) -> Any:
        if (
            isinstance(part, File)
            and (text := part.text)
            and (new := swapped(text, values)) != text
        ):
            return part.replace(data=new.encode())
        return part

    whole = msgspec.json.decode(
        msgspec.json.encode(swapped(plain(messages), values)), type=list[Message]
    )
    return [
        one if isinstance(one.content, str) else one.replace(content=[*map(restored, one.content)])
        for one in whole
    ]
