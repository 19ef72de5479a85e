"""The `wrap_agent` hooks around the loop, which may call it more than once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from .._api.driver import Around, Call, compose, layers
from .._api.requests import AgentRequest
from .._run.plan import SPECIALIST
from .._run.view import RunView
from .._support.pause import Pause
from ..errors import MiddlewareError
from ..messages import Message
from .handoff import Handoff, hand_over
from .loop import paused, until_paused
from .node_hooks import check_no_guard_is_left
from .result import Result
from .tool_round import abandon_calls


class AgentHooks:
    """One run's way through the hooks."""

    _entered: frozenset[int] = frozenset()  # on a team: the owners of the hooks around the loop
    _agents: tuple[str, ...] = ()  # who had the run when these hooks first called the loop
    _is_outermost = True

    def __init__(self, run: RunView) -> None:
        self._run = run
        self._history: list[Message] | None = None  # as it was before the input
        self._input: list[Message] = []
        self._looping = False
        self._last: Result | None = None  # what the loop last gave the hooks

    async def call(self, hooks: Sequence[Around] = ()) -> Result:
        __tracebackhide__ = True
        run, turn = self._run, self._run.turn
        inner: Call = self._call_loop
        for around in reversed(hooks or turn.plan.wrap_agent):
            inner = partial(around, inner=inner)
        before, run.in_agent_hooks = turn.snapshot(), True
        try:
            result: Result = await inner(AgentRequest(run, [*turn.cursor.input]))
        except Pause as pause:
            turn.restore(before)
            check_no_guard_is_left(turn, ())
            return await paused(turn, pause)
        if self._last is None:  # a hook answered by itself, which is not recorded
            return result.replace(thread_id=run.thread_id)
        return await self._brought_up_to_date(result, self._last)

    async def _call_loop(self, request: AgentRequest) -> Result:
        """Innermost. Called again, it goes on after an error, or else starts over."""
        __tracebackhide__ = True
        run, turn = self._run, self._run.turn
        if self._looping:
            raise MiddlewareError("A wrap_agent hook called its handler twice at once. Take turns.")
        turn.follow_current_task()
        messages = [*request.messages]
        if self._history is None:
            self._history = turn.conversation.messages
            if turn.plan.team is not None:
                self._agents = turn.cursor.agents
                self._entered |= {id(hook.owner) for hook in run.hooks["wrap_agent"]}
        elif messages != self._input or turn.cursor.phase == "done":
            self._start_over(self._history)
        elif turn.journal is not None:
            await turn.journal.flush(turn.usage)
        self._input = messages
        if turn.cursor.phase == "start":
            turn.cursor.give_input(messages)
        questions, self._looping = run.enter_loop(), True
        try:
            self._last = await (until_paused(run) if turn.plan.team is None else self._as_team())
        finally:
            self._looping = False
            run.leave_loop(questions)
        return self._last

    async def _as_team(self) -> Result:
        """The hooks of an agent that takes over go inside these, around the rest of the run."""
        __tracebackhide__ = True
        run = self._run
        while not (new := [h for h in run.hooks["wrap_agent"] if id(h.owner) not in self._entered]):
            try:
                return await until_paused(run)
            except Handoff as handoff:
                name = handoff.name
            await hand_over(run, name)
        inner = AgentHooks(run)
        inner._entered, inner._is_outermost = self._entered, False
        return await inner.call(layers(new))

    def _start_over(self, history: list[Message]) -> None:
        turn = self._run.turn
        abandon_calls(turn)
        turn.cursor.rewind()
        if self._input:  # a resumed run has none, and so nothing to go back to
            turn.conversation.replace_history(history)
            if turn.cursor.agents != self._agents:
                turn.give_to(self._agents)
                turn.update({SPECIALIST: "".join(self._agents[-1:]) or None})
            if turn.inbox is not None:
                turn.inbox.rewind()

    async def _brought_up_to_date(self, result: Result, last: Result) -> Result:
        """Add what the hooks changed or used after the loop, unless they set that field."""
        turn, conversation = self._run.turn, self._run.turn.conversation
        if conversation.state is not last.state and last.status != "paused":
            conversation.make_valid()  # a finished thread is trusted when it is loaded
            if turn.journal is not None and turn.cursor.phase == "done":
                await turn.commit("done", release=self._is_outermost)
            if result.state is last.state:
                result = result.replace(state=conversation.state)
            if result.messages is last.messages:
                result = result.replace(messages=[*conversation.messages])
        if result.usage is last.usage and turn.usage is not last.usage:
            result = result.replace(usage=turn.usage)
        return result


async def past_guards(run: RunView, stored: Result) -> Result:
    """Nothing is left to run, but the caller must get the result as the guards would give it."""

    async def recall(request: AgentRequest) -> Result:
        return stored

    run.may_pause, run.in_agent_hooks = False, True
    guards = [hook for hook in run.hooks["wrap_agent"] if hook.owner.guard]
    result: Result = await compose(guards, recall)(AgentRequest(run, []))
    return result
