"""A model whose calls go through its provider's batch API."""

from __future__ import annotations

import math
import os
import threading
from hashlib import sha256
from pathlib import Path
from typing import Any

from anyio.to_thread import run_sync

from ..._api.countdown import Countdown
from ..._api.model import Model, WrappedModel
from ..._api.requests import ModelRequest
from ..._api.run import Run
from ..._values.deltas import whole_calls, whole_texts
from ...errors import ContextOverflowError, ModelError, StoreError
from ...events import Emit
from ...messages import AssistantMessage
from .._anthropic.model import Anthropic
from .._common import http
from .._common.failures import as_profile_says
from .._common.wire import Decoder
from .._names import resolve_model
from .._openai.model import OpenAIChat, OpenAIResponses
from . import INPUT_KEY, row_digest
from .anthropic import AnthropicBatches
from .api import BatchAPI
from .calls import OVERHEAD, Call
from .gatherer import Gatherer
from .openai import OpenAIBatches
from .record import Record
from .search import Search
from .sender import Sender, logger


class BatchModel(WrappedModel):
    """Gathers the calls of many runs into batches, which cost half and take up to a day.

    `model` is one of OpenAI's or Anthropic's. `record` is a file for this job, which lists what
    was sent and keeps the replies, so that after a restart no request is paid for again.

    A batch leaves once no new call has come for `gather` seconds. The provider is asked how it
    is doing every `poll_interval` seconds. A call that is cancelled leaves its batch running.
    """

    changes_replies = False

    def __init__(
        self,
        model: Model | str,
        record: str | os.PathLike[str],
        *,
        gather: float = 5.0,
        poll_interval: float = 30.0,
    ) -> None:
        super().__init__(resolve_model(model))
        if not (0 < gather < math.inf and 0 < poll_interval < math.inf):
            raise ValueError("gather and poll_interval are seconds, and must be above zero.")
        self.batched = True
        self.record = Path(record).expanduser().resolve()
        self._api = _api_of(self.model)
        self._gather, self._poll_interval = gather, poll_interval
        self._gatherers: dict[int, Gatherer] = {}  # for each thread whose loop has waiting calls

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_gatherers": {}}

    async def generate(self, request: ModelRequest, emit: Emit | None) -> AssistantMessage:
        try:
            call, decoder = self._call_for(request.replace(model=self.model))
            # Like a wait for a rate limit, this is no reason for a timeout or a hedge.
            with Countdown.stopped(request):
                await self._wait(call)
            reply = _reply_of(call, decoder)
        except ModelError as error:
            if error.model:
                raise
            failure = as_profile_says(error, self._api.model.traits)
            http.label(failure, self.id, {})
            raise failure from error.__cause__
        if emit is not None:
            for delta in (*whole_texts(reply), *whole_calls(reply)):
                await emit(delta)
        return reply

    async def cancel(self) -> int:
        """Cancel the record's running batches, and return how many. Any process may call this.

        What the provider has answered so far is billed, and is collected as usual.
        """
        if not await run_sync(self.record.exists):
            return 0
        submissions, count = await run_sync(Record(self.record).submissions), 0
        for one in submissions:
            if one.id is not None:
                batch = await self._api.get(one.id)
            elif found := await Search(self._api, one, 0).look({one.id for one in submissions}):
                batch = found
            else:
                logger.warning(
                    "A batch of %d request(s) was not cancelled, because its id is unknown. If "
                    "the provider's console shows it, cancel it there.",
                    one.size,
                )
                continue
            if not (batch.has_ended or batch.is_cancelled):
                await self._api.cancel(batch.id)
                count += 1
        return count

    async def forget(self) -> None:
        """Drop the replies that calls have had, so that the same requests would be asked anew.

        Call it once the job's results are safe. The file goes too, unless more is to be collected.
        """
        await run_sync(_forget, Record(self.record))

    async def job_id(self) -> str:
        """A random name, which lasts as long as the record does."""
        return await run_sync(Record(self.record).job_id)

    def _call_for(self, request: ModelRequest) -> tuple[Call, Decoder]:
        api, run = self._api, request.run
        _, body, decoder = api.model.encode(request, False)
        if len(body) + OVERHEAD > api.max_bytes:
            raise ContextOverflowError(
                f"The request has {len(body):,} bytes, and a batch holds {api.max_bytes:,}."
            )
        top, keeps_its_id = run, True
        while top.parent is not None:
            keeps_its_id &= top._is_stored_in_parent()
            top = top.parent
        stored_id, content = top.id if _is_stored(top) else "", body
        row = top.state.get(INPUT_KEY) or ""
        # Of equal rows, one that runs after a restart must not get the reply that another has had.
        owner = stored_id or row
        if request.purpose == "reply":
            if run.tools and not stored_id:
                raise StoreError(_NEEDS_THREADS)
            if stored_id and keeps_its_id:
                # The run and its history identify this call, even if the prompt has the date in it.
                owner = run.id
                if request.system_prompt:
                    content = api.model.encode(request.replace(system_prompt=None), False)[1]
        key = row_digest(top.thread_id if stored_id else None, row)
        key += sha256(f"{self.id} {owner} ".encode() + content).digest()
        return Call(key, body, decoder.prefix, run.connection(_Session, _Session).id), decoder

    async def _wait(self, call: Call) -> None:
        thread = threading.get_ident()
        if (gatherer := self._gatherers.get(thread)) is None:
            sender = Sender(self._api, Record(self.record), self._gather, self._poll_interval)
            gatherer = self._gatherers[thread] = Gatherer(sender)
        try:
            await gatherer.wait(call)
        finally:
            if gatherer.is_idle:
                del self._gatherers[thread]


_NEEDS_THREADS = (
    "An agent with tools needs stored threads to use a BatchModel. Otherwise a restart would run "
    "the tools again, and pay again if their results differ. Give the agent a store, as in "
    'store=SQLiteStore("threads.db"), and use agent.batch or pass a thread_id.'
)


class _Session:
    """Stands for an open agent, a batch, or a run outside both, as their connections do."""

    def __init__(self) -> None:
        self.id = os.urandom(8).hex()

    async def aclose(self) -> None:
        """There is nothing to close."""


def _is_stored(run: Run) -> bool:
    """Whether the run keeps its id and its tools' results through a restart."""
    return run.thread_id is not None and run.agent is not None and run.agent.store.durable


def _api_of(model: Model) -> BatchAPI:
    if isinstance(model, WrappedModel):
        raise ValueError(
            "A BatchModel sends requests itself, so it would skip the wrapper of this model. "
            "Wrap the BatchModel instead, as in BatchModel(...).with_middleware(...)."
        )
    if isinstance(model, Anthropic) and model.provider == "anthropic":
        return AnthropicBatches(model)
    if model.provider in ("openai", "openai-compatible"):
        if isinstance(model, OpenAIChat):
            return OpenAIBatches(model, "/v1/chat/completions")
        if isinstance(model, OpenAIResponses):
            return OpenAIBatches(model, "/v1/responses")
    raise ValueError(
        f"{model.id} has no batch API that enfold knows. Use a model of OpenAI's or Anthropic's, "
        'such as "openai:gpt-5.5".'
    )


def _reply_of(call: Call, decoder: Decoder) -> AssistantMessage:
    if isinstance(call.result, Exception):
        raise call.result
    assert call.result is not None
    decoder.prefix = call.prefix
    try:
        decoder.read_whole(call.result)
        return decoder.message()
    except http.MALFORMED as error:
        raise http.unreadable(error) from None


def _forget(record: Record) -> None:
    if record.path.exists():
        record.hold()
        try:
            record.forget_given()
        finally:
            record.release()
