"""The one way in: every run starts here, from a `RunSpec`."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Protocol, cast

from .._api.hook_checks import as_middleware
from .._api.middleware import Middleware
from .._api.requests import RunResult
from .._api.run import CALLER, CURRENT, AgentSettings, Run, current_run
from .._api.scope import SCOPED
from .._journal.journal import hold
from .._loop.lifecycle import resume, start
from .._run.inbox import Inbox
from .._run.plan import Plan
from .._run.spec import RunSpec
from .._run.streamer import Streamer
from .._run.turn import Turn
from .._run.view import RunView
from .._support.concurrency import reraise, unwrap
from .._support.connections import Connections
from .._values.context import checked_context
from .._values.input import Input, to_messages
from ..errors import ThreadBusyError
from ..messages import NO_USAGE, Message, Usage, UserMessage
from ..stores import Store
from .event_stream import EventStream
from .plans import Plans, tools_with
from .sessions import Sessions, lifespans

MAX_BY = 512


def describe(
    messages: Sequence[Message] = (),
    thread_id: str | None = None,
    state: Any = None,
    discard_pause: bool = False,
    answers: Any = None,
    context: Any = None,
    middleware: Iterable[Middleware] = (),
    by: str | None = None,
) -> RunSpec:
    """The spec of a run that starts here: in this scope, for this caller, and inside this run."""
    if by is not None and not (isinstance(by, str) and by.isprintable() and 0 < len(by) <= MAX_BY):
        raise ValueError(f"`by` names who answers, in 1 to {MAX_BY} printable characters.")
    parent, caller, scoped = current_run(), CALLER.get(), SCOPED.get()
    inherited = () if parent is None else inherited_from(parent)
    own = as_middleware(middleware) if middleware else ()
    return RunSpec(
        messages, thread_id, state, discard_pause, answers, caller, by,
        context, own, scoped, parent, inherited,
    )  # fmt: skip


def inherited_from(parent: Run | None) -> tuple[Middleware, ...]:
    """What a run that starts now, inside `parent`, takes over from it."""
    if not isinstance(parent, RunView):
        return ()
    offered = parent.turn.plan.inheritable
    if parent.in_tool_body:
        return offered
    # A hook is starting this run. It may be a guard's own, which would then start runs forever.
    return tuple(one for one in offered if not one.guard)


def new_messages(input: Input) -> list[Message]:
    if type(input) is str and input.isascii():
        return [UserMessage(input)]
    if messages := to_messages(input):
        return messages
    raise ValueError("The input has no message. To go on without one, use agent.resume.")


class Runnable(AgentSettings, Protocol):
    """An agent, as the layers below `Agent` know it."""

    @property
    def runner(self) -> Runner: ...
    @property
    def replace(self) -> Callable[..., Runnable]: ...


class Runner:
    """Starts the runs of one agent, or of the functions under one `with_middleware`."""

    def __init__(
        self, middleware: Sequence[Middleware], agent: AgentSettings | None = None
    ) -> None:
        self.plans = Plans(middleware, agent)
        self.sessions = Sessions()  # the copies of an agent share one

    def run(self, spec: RunSpec) -> Awaitable[RunResult[Any]]:
        return PreparedRun(self, spec).run()

    def stream(self, spec: RunSpec) -> EventStream[Any]:
        return EventStream(self.sessions, PreparedRun(self, spec).run)


class PreparedRun:
    """A run whose spec has been checked. After `run`, it tells how far even a failed one got."""

    def __init__(
        self,
        runner: Runner,
        spec: RunSpec,
        sessions: Sessions | None = None,
        *,
        checks_context: bool = True,
    ) -> None:
        plan, context = runner.plans.plain, spec.context
        if spec.scoped or spec.middleware or spec.inherited:
            # Inherited controls may decide by the context, as a permission does.
            needs_context = context is None and not plan.context_schemas
            if needs_context and spec.parent and any(one.control for one in spec.inherited):
                context = spec.parent.context
                spec = spec.replace(context=context)
            plan = runner.plans.get(spec.scoped, spec.middleware, spec.inherited)
        if plan.context_schemas and checks_context:
            context = checked_context(context, plan.context_schemas)
        self.spec, self.plan, self._context = spec, plan, context
        self._sessions = sessions or runner.sessions
        self._turn: Turn | None = None

    @property
    def usage(self) -> Usage:
        return NO_USAGE if self._turn is None else self._turn.usage

    @property
    def has_replied(self) -> bool:
        """Whether the model has replied, so that tools may have run."""
        return self._turn is not None and self._turn.cursor.replied

    async def run(self, streamer: Streamer | None = None, inbox: Inbox | None = None) -> Any:
        """Do the work as the current run, with all that its plan needs open."""
        __tracebackhide__ = True
        turn = self._turn = self._new_turn(streamer, inbox)
        run, plan, cancels = RunView(turn), self.plan, turn.cancels
        outer = CURRENT.get()
        CURRENT.set(run)
        turn.connections.users += 1
        try:
            if plan.lifespans and not plan.lifespan_owners <= turn.resources.keys():
                work: Any = self._with_lifespans(run)
            else:
                if plan.toolsets:
                    turn.use_resources(turn.resources, tools_with(plan, turn.resources))
                work = self._work(run)
            return await (work if cancels is None else cancels.watch(work))
        except BaseExceptionGroup as errors:
            reraise(unwrap(errors))
        finally:
            turn.end()
            if CURRENT.get() is run:  # not so if another task collects the run of a dead loop
                CURRENT.set(outer)
            if turn.connections.leave():
                await turn.connections.close()

    def _new_turn(self, streamer: Streamer | None, inbox: Inbox | None) -> Turn:
        """Borrow connections and resources from the open agent, or else from the parent run."""
        session, outer = self._sessions.find(), self.spec.parent
        parent = near = None
        if outer is not None and isinstance(outer, RunView) and not outer.ended:
            parent = outer.turn
            near = parent if parent.os_thread == threading.get_ident() else None
        lender = session or near
        connections = Connections() if lender is None else lender.connections
        turn = Turn(self.spec, self.plan, self._context, parent, connections, streamer, inbox)
        if near is not None:
            turn.use_resources(near.resources)
        if session is not None and session.resources:
            turn.use_resources({**turn.resources, **session.resources})
        return turn

    async def _with_lifespans(self, run: RunView) -> Any:
        async with lifespans(self.plan.lifespans, run.turn.resources) as resources:
            tools = tools_with(self.plan, resources) if self.plan.toolsets else None
            run.turn.use_resources(resources, tools)
            return await self._work(run)

    def _work(self, run: RunView) -> Awaitable[Any]:
        """An agent's run. A wrapped function and a lone model call put their own work here."""
        if self.spec.thread_id is None and self.spec.messages and run.turn.streamer is None:
            return start(run)
        return self._on_thread_or_streamed(run)

    async def _on_thread_or_streamed(self, run: RunView) -> RunResult[Any]:
        __tracebackhide__ = True
        turn, spec = run.turn, self.spec
        if spec.thread_id is None and spec.messages:
            result = await start(run)
        else:
            async with hold(_free_store(turn), cast(str, spec.thread_id)) as journal:
                turn.load(journal)
                result = await (start(run) if spec.messages else resume(run))
        if turn.streamer is not None:
            await turn.streamer.finish(run, result)
        return result


def store_of(spec: RunSpec, plan: Plan) -> Store | None:
    return spec.store if spec.store is not None or plan.agent is None else plan.agent.store


def _free_store(turn: Turn) -> Store:
    """The run's store, unless a run around it holds the same thread there."""
    store, outer = store_of(turn.spec, turn.plan), turn.parent
    assert store is not None
    while outer is not None:
        if (
            outer.spec.thread_id == turn.spec.thread_id
            and store_of(outer.spec, outer.plan) is store
        ):
            raise ThreadBusyError(
                f"A run on thread {turn.spec.thread_id!r} started another on the same thread, and "
                "each would wait for the other. Give the inner run its own thread id, or none."
            )
        outer = outer.parent
    return store
