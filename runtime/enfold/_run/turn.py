"""The parts of one run, and how they are loaded from a thread and committed to it."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from anyio.lowlevel import checkpoint_if_cancelled

from .._journal.format import Entry, Position, Saved
from .._journal.journal import Journal
from .._support.asyncio_backend import watch_native_cancels
from .._support.connections import Connections
from .._values.ids import random_hex
from .._values.state import NOTHING
from ..events import Interrupt
from ..messages import NO_USAGE, Usage
from ..stores import Status
from ..stores._mail import MailChanges
from .calls import Calls
from .conversation import Conversation, Snapshot
from .cursor import Cursor, read_jump
from .expiry import timer_for
from .inbox import Inbox
from .plan import SPECIALIST, Plan
from .spec import RunSpec
from .tools import ToolsByName

if TYPE_CHECKING:
    from .streamer import Streamer


class Turn:
    """What the loop knows of a run. Hooks and tools see it through a `RunView`.

    Each part keeps its own invariants, and only the methods here assign the turn's attributes.
    """

    expired: Collection[str] = ()  # the ids of the questions that this resume found expired

    def __init__(
        self,
        spec: RunSpec,
        plan: Plan,
        context: Any,
        parent: Turn | None,
        connections: Connections,
        streamer: Streamer | None,
        inbox: Inbox | None,
    ) -> None:
        self.spec, self.plan, self.context, self.parent = spec, plan, context, parent
        self.connections, self.streamer, self.inbox = connections, streamer, inbox
        self.conversation = Conversation(plan.state_schema)
        self.cursor = Cursor()
        self.calls = Calls(plan.tools)
        self.os_thread = threading.get_ident()
        self.cancels = watch_native_cancels()  # None on trio
        self.journal: Journal | None = None
        self.resources: Mapping[int, Any] = NOTHING  # what lifespans yielded, by their owner's id
        self.usage = NO_USAGE
        self.ended = False
        self.locals: dict[Any, Any] = {}
        self._id = ""
        self.number = 0  # of this turn in its thread

    @property
    def id(self) -> str:
        if not self._id:
            self._id = random_hex(8)
        return self._id

    def use_resources(self, resources: Mapping[int, Any], tools: ToolsByName | None = None) -> None:
        """Take what lifespans have opened, with the tools of any toolsets among them."""
        self.resources = resources
        if tools is not None:
            self.calls = Calls(tools)

    def give_to(self, agents: tuple[str, ...]) -> None:
        """Take the plan and the tools of the last of `agents`, who have had the run in turn."""
        team = self.plan.team
        assert team is not None
        self.plan = plan = team.plan_after(agents)
        self.cursor.agents = agents
        self.calls = Calls(team.tools_with(plan, self.resources) if plan.toolsets else plan.tools)

    def follow_current_task(self) -> None:
        """A `wrap_agent` hook may call the loop from another task, even after the run's end."""
        if self.cancels is not None:
            self.cancels = self.cancels.of_current_task()

    def stop_if_cancelled(self) -> Awaitable[None]:
        """A hook or a tool may have swallowed a cancellation."""
        return checkpoint_if_cancelled() if self.cancels is None else self.cancels.check()

    def end(self) -> None:
        self.ended = True
        if self.cancels is not None:
            self.cancels.forget()

    def add_usage(self, usage: Usage) -> None:
        self.usage = usage if self.usage is NO_USAGE else self.usage + usage
        if self.parent is not None:
            self.parent.add_usage(usage)

    def update(self, changes: Mapping[str, Any], *, by_guard: bool = False) -> None:
        """Apply all of a hook's changes, or none."""
        jump = read_jump(changes)
        self.conversation.update(changes, by_guard=by_guard)
        self.cursor.request_jump(jump)

    def snapshot(self) -> tuple[Snapshot, str | None]:
        return self.conversation.snapshot(), self.cursor.jump

    def restore(self, snapshot: tuple[Snapshot, str | None]) -> None:
        """Undo the updates of a hook that paused, since it will make them again."""
        self.conversation.restore(snapshot[0])
        self.cursor.reset_jump(snapshot[1])

    # The thread

    def load(self, journal: Journal) -> None:
        """Take up the thread where its journal ends."""
        self.journal, saved = journal, journal.saved
        journal.agent = self.plan.agent.name if self.plan.agent else None
        self._id, self.number, self.usage = saved.at.run, saved.at.turn, saved.usage
        self.conversation.load(journal)
        self.cursor = Cursor.at(saved.at)
        if (team := self.plan.team) is not None:
            journal.agent = team.plans[""].agent.name  # type: ignore[union-attr]
            if (name := self.conversation.values[SPECIALIST] or "") in team.plans:
                self.give_to((*saved.at.agents[:-1], name) if name or saved.at.agents else ())
        self.calls.load(saved)

    def note_expired(self, ids: Collection[str]) -> None:
        self.expired = ids

    def recall(self, saved: Saved) -> None:
        """Become an earlier run of the thread, only to be read. Its journal holds no lease."""
        assert self.journal is not None
        earlier = Journal(self.journal.store, self.journal.lease.thread_id, None)
        earlier.saved, self.conversation = saved, Conversation(self.plan.state_schema)
        self.load(earlier)

    def begin_next(self) -> None:
        """Become the thread's next run, in place of the one that was loaded."""
        self._id, self.number, self.usage = "", self.number + 1, NO_USAGE
        self.cursor, self.calls = Cursor(), Calls(self.calls.tools)

    async def commit_on_entry(self) -> None:
        """Commit on entering a phase, unless the run was resumed in it."""
        assert self.journal is not None
        at = self.journal.saved.at
        if at.phase != self.cursor.phase or at.step != self.cursor.step or at.run != self._id:
            await self.commit("unfinished")
        if self.inbox is not None:
            await self.inbox.between_steps()

    async def commit(
        self, status: Status, waiting: Sequence[Interrupt] = (), *, release: bool = False
    ) -> None:
        """Record the history, the state and the position. Call it only on a thread."""
        assert self.journal is not None
        entry = Entry(usage=self.usage if self.usage != self.journal.saved.usage else None)
        self.conversation.describe_changes(entry)
        entry.at = self._position(status, waiting)
        mail = None
        if status == "paused" and (timer := timer_for(self, [*waiting] or self._open_questions())):
            entry.timer, mail = timer.id, MailChanges(add=[timer])
        await self.journal.write(entry, status, release=release, mail=mail)
        self.conversation.mark_saved()

    def _open_questions(self) -> Sequence[Interrupt]:
        assert self.journal is not None
        return self.journal.saved.interrupts()

    def _position(self, status: Status, waiting: Sequence[Interrupt]) -> Position:
        cursor, calls = self.cursor, self.calls
        has_open_calls = cursor.phase in ("after_model", "tools")
        return Position(
            run=self.id,
            turn=self.number,
            phase=cursor.phase,
            step=cursor.step,
            hook=cursor.hook,
            input=tuple(cursor.input),
            waiting=tuple(waiting),
            jump=cursor.jump,
            replied=cursor.replied,
            corrections=cursor.corrections if status == "paused" else 0,  # an error resets them
            shadowed=calls.shadowed or (calls.swapped() if has_open_calls else ()),
            withheld=calls.withheld,
            controls=self.plan.controls if status != "done" else (),
            context=self.spec.context is not None and status != "done",
            agents=cursor.agents if status != "done" else (),
        )
