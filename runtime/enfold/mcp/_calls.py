"""Calling a server's tool, and pausing the run when the server has a question.

A pause unwinds the tool's function, while the server is still waiting for its answer. So the call
runs in a task of the connection, and the function finds it there again when the run resumes.
"""

from __future__ import annotations

import logging
from collections import Counter
from math import inf
from typing import Any

import anyio
import anyio.abc
import mcp
import msgspec
from mcp import types
from pydantic import ValidationError

from .._api.run import Run, current_run
from .._support.pause import Pause
from ..errors import ThreadError
from ..messages import ToolMessage
from ._connection import Connection
from ._errors import ConnectionLostError, NotRunError
from ._questions import ASKER, Asker, Question
from ._results import to_message
from ._session import Session

logger = logging.getLogger("enfold.mcp")

KEPT_WAITING = 3600.0  # A paused call is kept for this many seconds.

_UNREADABLE = "The server's result is not valid MCP, and is left out. The call may well have run."
_LOST = (
    "The user answered the server's question, but the call had ended by then. It may have done "
    "part of its work before it asked. If that is safe to repeat, make the same call again, and "
    "the answer will be used."
)
_COULD_NOT_ASK = (
    "The call stopped when the server could not ask the user a question, which it now can. It may "
    "have done part of its work before that. If that is safe to repeat, make the same call again."
)


class _CannotAskError(Exception):
    """The tool asks in mid-call, as with `ctx.elicit`, and the stateless protocol cannot."""


class Call(Asker):
    """One `tools/call`. It has an `outcome` once it is over."""

    def __init__(self, session: Session, name: str, args: dict[str, Any]) -> None:
        super().__init__()
        self.session, self.name, self.args = session, name, args
        self.scope = anyio.CancelScope()
        self.outcome: ToolMessage | Exception | None = None
        self.answered = Counter[bytes]()  # A server may put the same question twice.

    async def run(self) -> None:
        ASKER.set(self)
        self.session.askers.add(self)
        try:
            with self.scope:
                self.outcome = await self._result()
        except Exception as error:
            self.outcome = error
        finally:
            self.session.askers.remove(self, was_cancelled=self.outcome is None and not self.paused)
            if self.outcome is None:
                self.outcome = ConnectionLostError(
                    f"The agent was closed, so the outcome of {self.name!r} is unknown."
                )
            self.changed.notify()

    async def _result(self) -> ToolMessage:
        try:
            try:
                return await self._send()
            except mcp.MCPError as error:
                if not await self._has_visited_pages(error):
                    raise
                return await self._send()
        except mcp.MCPError as error:  # The server is there, and turned the call down.
            if (
                self.answered
                and error.code == types.INVALID_PARAMS
                and "requestState" in str(error)
            ):
                raise NotRunError(
                    f"The server no longer knows the call to {self.name!r}."
                ) from error
            if self.session.is_stateless and "Cannot send 'elicitation/create'" in str(error):
                raise _CannotAskError from error
            if error.code == types.PARSE_ERROR:
                return ToolMessage(_UNREADABLE, is_error=True)
            details = "" if error.data is None else f"\n{msgspec.json.encode(error.data).decode()}"
            return ToolMessage(f"Error: {error}{details}", is_error=True)
        except mcp.InputRequiredRoundsExceededError:
            return ToolMessage("Error: the server kept asking for more input.", is_error=True)
        except ValidationError:
            logger.warning("The result of %s is not valid MCP.", self.name)
            return ToolMessage(_UNREADABLE, is_error=True)

    async def _send(self) -> ToolMessage:
        client = self.session.client
        return to_message(
            await self.session.request(self.name, lambda: client.call_tool(self.name, self.args))
        )

    async def _has_visited_pages(self, error: mcp.MCPError) -> bool:
        """A server may refuse a call until the user has been to a web page, as to sign in."""
        if error.code != types.URL_ELICITATION_REQUIRED:
            return False
        pages = mcp.UrlElicitationRequiredError.from_error(error.error).elicitations
        for page in pages:
            if (await self.ask(page)).action != "accept":
                return False
        return bool(pages)

    @property
    def paused(self) -> bool:
        return self.scope.deadline != inf


class Calls:
    """The calls to one server. Those that are paused wait here, by their idempotency keys."""

    def __init__(self, connection: Connection, label: str, tasks: anyio.abc.TaskGroup) -> None:
        self._connection, self._label, self._tasks = connection, label, tasks
        self._paused: dict[str, Call] = {}

    async def call(self, tool: types.Tool, args: dict[str, Any]) -> ToolMessage:
        run = current_run()
        try:
            return await self._follow(run, tool, args)
        except NotRunError:
            return await self._follow(run, tool, args)

    async def _follow(self, run: Run | None, tool: types.Tool, args: dict[str, Any]) -> ToolMessage:
        earlier = [] if run is None else run._tool_answers()
        # A function of the user's may call this tool, and have paused on questions of its own.
        earlier = [one for one in earlier if _is_from(tool, one[0].payload)]
        call = self._take_paused(run) if run and earlier else None
        if call is None:
            session = await self._connection.session()
            if run and earlier and not _may_start_again(session, tool):
                self._spare_answers(run, tool.name, args).extend(earlier)
                return ToolMessage(_LOST, is_error=True)
            call = Call(session, tool.name, args)
            self._tasks.start_soon(self._run, call)
        try:
            while call.outcome is None:
                if (question := call.open_question) is None:
                    await call.changed.wait()
                else:
                    question.answer = question.read(self._answer(run, call, question))
                    question.answered.set()
        except Pause:
            assert run is not None
            call.scope.deadline = anyio.current_time() + KEPT_WAITING
            self._paused[run.idempotency_key] = call
            raise
        except BaseException:
            call.scope.cancel()
            raise
        if isinstance(call.outcome, _CannotAskError):
            self._connection.use_handshake(call.session)
            if _is_repeatable(tool) and not (await self._connection.session()).is_stateless:
                return await self._follow(run, tool, args)
            return ToolMessage(_COULD_NOT_ASK, is_error=True)
        if isinstance(call.outcome, Exception):
            raise call.outcome
        await call.session.tools_listed()
        return call.outcome

    async def _run(self, call: Call) -> None:
        await call.run()
        for question in call.questions:  # Otherwise the server would wait for these for ever.
            question.answer = types.ElicitResult(action="cancel")
            question.answered.set()
        if call.paused:
            # The server may have gone on without an answer. Its result is kept for the resume.
            if isinstance(call.outcome, ToolMessage):
                await anyio.sleep_until(call.scope.deadline)
            self._paused = {key: other for key, other in self._paused.items() if other is not call}

    def _take_paused(self, run: Run) -> Call | None:
        call = self._paused.pop(run.idempotency_key, None)
        if call is not None and call.outcome is None:
            if not call.session.is_open:
                call.scope.cancel()
                return None
            call.scope.deadline = inf
        return call

    def _answer(self, run: Run | None, call: Call, question: Question) -> Any:
        if run is None:
            return {"action": "cancel"}
        payload = {**question.payload, "server": self._label, "tool": call.name}
        for asked, answer in (spare := self._spare_answers(run, call.name, call.args)):
            if (asked.payload, asked.schema) == (payload, question.schema):
                spare.remove((asked, answer))
                return answer
        # With its words as the key, an answer cannot be given to a question that has changed.
        words = msgspec.json.encode([payload, question.schema], order="sorted")
        key = f"{words.decode()}#{call.answered[words]}"
        try:
            answer = run.interrupt(
                payload, key=key, answer_type=question.schema, validate=question.read
            )
        except ThreadError:
            logger.warning(
                "%s has a question for the user, and the run has no thread to wait in. The "
                "question was cancelled. Pass thread_id= to the run.",
                call.name,
            )
            return {"action": "cancel"}
        call.answered[words] += 1
        return answer

    def _spare_answers(self, run: Run, name: str, args: dict[str, Any]) -> list[Any]:
        """Answers whose call was lost, for when the model makes that call again."""
        key = self, name, msgspec.json.encode(args, order="sorted")
        answers: list[Any] = run.locals.setdefault(key, [])
        return answers


def _may_start_again(session: Session, tool: types.Tool) -> bool:
    """In the stateless protocol, a call that asks a question has not yet done its work."""
    return session.is_stateless or _is_repeatable(tool)


def _is_repeatable(tool: types.Tool) -> bool:
    hints = tool.annotations or types.ToolAnnotations()
    return bool(hints.read_only_hint or hints.idempotent_hint)


def _is_from(tool: types.Tool, payload: Any) -> bool:
    is_question = isinstance(payload, dict) and payload.get("type") == "elicitation"
    return is_question and payload.get("tool") == tool.name
