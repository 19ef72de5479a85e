"""A server's questions to the user (elicitation): their form, and which call each belongs to."""

from __future__ import annotations

from contextvars import ContextVar
from math import inf
from typing import Any

import anyio
from mcp import types

from .._support.notifier import Notifier

_STRAGGLERS = 5.0  # For this many seconds, a cancelled call may still be the one that asks.

ASKER: ContextVar[Asker | None] = ContextVar("enfold.mcp.asker", default=None)


class Question:
    """`payload` and `schema` are those of the pause."""

    answer: types.ElicitResult

    def __init__(self, params: types.ElicitRequestParams) -> None:
        self.payload = {"type": "elicitation", "message": params.message}
        self.answered = anyio.Event()
        accept = _with_action("accept")
        if isinstance(params, types.ElicitRequestURLParams):
            self.payload["url"] = params.url
        else:
            form = {k: v for k, v in params.requested_schema.items() if k != "$schema"}
            accept["properties"]["content"] = form
            accept["required"] += ["content"] if form.get("required") else []
        self.schema = {"anyOf": [accept, _with_action("decline"), _with_action("cancel")]}

    def read(self, answer: Any) -> types.ElicitResult:
        """The answer as the server gets it. One that it cannot be sent is a `ValueError`."""
        result = types.ElicitResult.model_validate(answer)
        if result.action == "accept" and "url" not in self.payload:
            result.content = result.content or {}
        return result


def _with_action(action: str) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {"action": {"const": action}},
        "required": ["action"],
        "additionalProperties": False,
    }


class Asker:
    """A call under way, with the questions that it is waiting on."""

    def __init__(self) -> None:
        self.questions: list[Question] = []
        self.changed = Notifier()

    @property
    def open_question(self) -> Question | None:
        return next((one for one in self.questions if not one.answered.is_set()), None)

    async def ask(self, params: types.ElicitRequestParams) -> types.ElicitResult:
        question = Question(params)
        # A front end will make a link of the address, so it must not be a script or a local file.
        if not question.payload.get("url", "https://").lower().startswith(("http://", "https://")):
            return types.ElicitResult(action="decline")
        self.questions.append(question)
        self.changed.notify()
        try:
            await question.answered.wait()
        finally:
            self.questions.remove(question)
        return question.answer


class Askers:
    """The calls under way in one session, which may be those of different users.

    Over HTTP, and in the stateless protocol, a question arrives in the context of its call. Older
    stdio servers do not say which call asks, so that is found by elimination, and never guessed.
    """

    def __init__(self) -> None:
        self._calls: set[Asker] = set()
        self._unplaced: list[set[Asker]] = []  # For each question, the calls that may have asked.
        self._changed = Notifier()
        self._last_cancelled = -inf

    def add(self, call: Asker) -> None:
        self._calls.add(call)

    def remove(self, call: Asker, *, was_cancelled: bool) -> None:
        self._calls.discard(call)
        if was_cancelled and not call.questions:
            self._last_cancelled = anyio.current_time()
        self._rule_out(call)

    async def on_question(
        self, context: Any, params: types.ElicitRequestParams
    ) -> types.ElicitResult | types.ErrorData:
        if (call := ASKER.get() or await self._find_asker()) is None:
            problem = "The client cannot tell which call is asking. Make this call on its own."
            return types.ErrorData(code=types.INVALID_REQUEST, message=problem)
        return await call.ask(params)

    async def _find_asker(self) -> Asker | None:
        arrived = anyio.current_time()
        possible = {call for call in self._calls if call.open_question is None}
        self._unplaced.append(possible)
        try:
            # If there are as many questions as calls, all of those wait and none will end.
            while len(possible) > sum(other <= possible for other in self._unplaced):
                await self._changed.wait()
        finally:
            self._unplaced = [other for other in self._unplaced if other is not possible]
        if len(possible) != 1 or self._last_cancelled > arrived - _STRAGGLERS:
            return None
        self._rule_out(call := possible.pop())
        return call

    def _rule_out(self, call: Asker) -> None:
        for possible in self._unplaced:
            possible.discard(call)
        self._changed.notify()
