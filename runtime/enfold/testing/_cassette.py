"""`Cassette`: a middleware that records model calls, and later answers them from the record."""

from __future__ import annotations

import inspect
import math
import os
import re
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import anyio
import anyio.to_thread

from .._api.middleware import Hook, Middleware, ModelFlow, ModelHandler
from .._api.model import Model, WrappedModel
from .._api.requests import ModelRequest
from .._api.scope import middleware_scope
from .._support.concurrency import run_to_end
from ..errors import ModelError
from ..events import Delta, Emit, ToolCallDelta
from ..messages import AssistantMessage
from ._recorded import (
    Masks,
    deltas_from,
    error_from,
    recorded_deltas,
    recorded_error,
    recorded_reply,
    recorded_request,
    reply_from,
)
from ._tape import TO_RECORD, CassetteError, Tape


class Cassette(Middleware):
    """Records model calls in a JSON file, and replays them once that file exists.

    `with Cassette(path):` covers every run in the block, and writes the file if the block ends
    without an error. Listed as a middleware, it writes whenever its agent closes without one, and
    takes that back after one.

    Args:
        record: True records anew, and False only replays. By default it records if the variable
            ENFOLD_RECORD is set, or if the file is missing and the variable CI is not set.
        ignore: Regular expressions for text that differs between runs, such as times and ids.
    """

    inherit = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        record: bool | None = None,
        ignore: Iterable[str | re.Pattern[str]] | str | re.Pattern[str] = (),
    ) -> None:
        self.path = Path(path).absolute()
        if record is None:
            record = _is_set("ENFOLD_RECORD") or not (self.path.exists() or _is_set("CI"))
        self.recording = record
        patterns = [ignore] if isinstance(ignore, str | re.Pattern) else ignore
        self._ignore = [re.compile(pattern) for pattern in patterns]
        self._volatile: set[str] = set()  # what the middleware that it has met make up
        self._tape = Tape(self.path) if record else Tape.read(self.path)
        self._blocks: list[ExitStack] = []
        self._users = 0  # the open agents, and the runs outside of those
        self._failure: CassetteError | None = None  # one that the test may not have seen
        self._is_spoilt = False

    def __enter__(self) -> Self:
        self._blocks.append(block := ExitStack())
        block.enter_context(middleware_scope(self))
        return self

    def __exit__(self, kind: type[BaseException] | None, *exc_info: Any) -> None:
        self._blocks.pop().close()
        if kind is None:
            self._raise_unseen_failure()
            self._save()

    async def lifespan(self) -> AsyncIterator[None]:
        self._users += 1
        try:
            yield
            if self._users == 1:
                self._raise_unseen_failure()
        except BaseException as error:
            if self._users == 1 and isinstance(error, Exception):
                self._failure = None  # The test gets an error as it is.
            # Half a recording must not stay, even if a cancellation is what cut it short.
            await run_to_end(anyio.to_thread.run_sync, self._tape.undo)
            raise
        finally:
            self._users -= 1
        if not self._users and not self._blocks:
            await anyio.to_thread.run_sync(self._save)

    async def wrap_model_attempt(self, request: ModelRequest) -> ModelFlow:
        # To stand in for the model, and not to answer here, lets the hooks further in run in a
        # replay too. It is also the way to the deltas.
        yield self._taped(request)

    def instrument(self, hook: Hook) -> Hook:
        """A hook further in may swap the model, which must not take the call off the cassette."""
        # This sees the hooks of every specialist, whose text may be in another agent's request.
        self._volatile.update(hook.owner.volatile_text)
        if hook.name != "wrap_model_attempt" or isinstance(hook.owner, Cassette):
            return hook
        original = hook.as_handler()

        async def keep_taped(request: ModelRequest, handler: ModelHandler) -> Any:
            if not self._is_taped(request.model):  # This hook is further out.
                return await original(request, handler)
            return await original(request, lambda inner: handler(self._taped(inner)))

        # With these, errors and `agent.explain()` still point to the hook's own source.
        signature = inspect.signature(keep_taped)
        vars(keep_taped).update(__signature__=signature, __wrapped__=hook.function)
        return hook.replace(keep_taped)

    def _taped(self, request: ModelRequest) -> ModelRequest:
        if self._is_taped(request.model):
            return request
        return request.replace(model=_TapedModel(request.model, self))

    def _is_taped(self, model: Model) -> bool:
        while isinstance(model, WrappedModel):
            if isinstance(model, _TapedModel) and model.cassette is self:
                return True
            model = model.model
        return False

    async def _generate(self, request: ModelRequest, emit: Emit | None) -> AssistantMessage:
        self._volatile.update(text for one in request.run.middleware for text in one.volatile_text)
        masks = Masks([*map(re.compile, sorted(self._volatile)), *self._ignore])
        asked = masks.hide_in_request(recorded_request(request))
        if self.recording:
            return await self._record(request, emit, self._tape.add(asked), masks)
        try:
            return await self._replay(emit, self._tape.take(asked), masks)
        except CassetteError as error:
            self._failure = self._failure or error
            raise

    async def _record(
        self, request: ModelRequest, emit: Emit | None, answer: dict[str, Any], masks: Masks
    ) -> AssistantMessage:
        deltas: list[Delta | ToolCallDelta] = []
        stopped_by: Exception | None = None
        started = anyio.current_time()

        async def note(delta: Delta | ToolCallDelta) -> None:
            nonlocal stopped_by
            assert emit is not None
            deltas.append(delta)
            try:
                await emit(delta)
            except Exception as error:  # This is a reader's error, and not the model's.
                stopped_by = error
                raise

        outcome: dict[str, Any] | None = None
        try:
            reply = await request.model.generate(request, emit and note)
            outcome = {"reply": recorded_reply(reply)}
            return reply
        except Exception as error:
            if error is not stopped_by and isinstance(error, ModelError):
                outcome = {"error": recorded_error(error)}
            elif error is not stopped_by:
                self._is_spoilt = True
                self._failure = CassetteError(
                    f"{self.path} was not written: {request.model.id} raised "
                    f"{type(error).__name__}, and only a ModelError can be replayed."
                )
            raise
        finally:
            outcome = outcome or {"cancelled_after": math.ceil(anyio.current_time() - started)}
            streamed = {"deltas": recorded_deltas(deltas, masks)} if deltas else {}
            self._tape.fill(answer, streamed | masks.hide_in_answer(outcome))

    async def _replay(
        self, emit: Emit | None, answer: dict[str, Any], masks: Masks
    ) -> AssistantMessage:
        answer = masks.restore(answer)
        reply = reply_from(answer["reply"]) if "reply" in answer else None
        if emit is not None:
            for delta in deltas_from(answer.get("deltas", []), reply):
                await emit(delta)
        if reply is not None:
            return reply
        if "error" in answer:
            raise error_from(answer["error"])
        # Whatever cancelled the call then, such as a timeout or a hedge, should do so again.
        await anyio.sleep(answer.get("cancelled_after", 0) + 5)
        raise CassetteError(
            f"This call was cancelled when {self.path} was recorded, and now it is not. {TO_RECORD}"
        )

    def _raise_unseen_failure(self) -> None:
        """A fallback or a `ToolError` may have caught it, and the test must fail all the same."""
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _save(self) -> None:
        if self.recording and not self._is_spoilt:
            self._tape.write()


class _TapedModel(WrappedModel):
    changes_replies = False

    def __init__(self, model: Model, cassette: Cassette) -> None:
        super().__init__(model)
        self.cassette = cassette

    async def generate(self, request: ModelRequest, emit: Emit | None) -> AssistantMessage:
        return await self.cassette._generate(request.replace(model=self.model), emit)


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false")
