"""What a batch does for a `BatchModel`: it gives inputs threads, so that a restart resumes them."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

import anyio
import msgspec

from .. import models
from .._api.model import WrappedModel
from .._api.tool import Tool
from .._launch.runner import Runnable, new_messages
from .._values.schema import encode_other
from ..errors import StoreError
from ..models._batch import row_digest
from ._items import BatchInput

logger = logging.getLogger("enfold.provider_batches")


def batch_model_of(agent: Runnable) -> models.BatchModel | None:
    model = agent.model
    while isinstance(model, WrappedModel) and model.batched:
        if isinstance(model, models.BatchModel):
            return model
        model = model.model
    return None


class JobThreads:
    """Names a thread after the job, the agent and the input, and not the input's position.

    So inputs may be added or reordered, and a changed prompt never gets an old answer.
    """

    def __init__(self, agent: Runnable, model: models.BatchModel) -> None:
        self._model = model
        plan = agent.runner.plans.plain
        tools = [(t.name, t.description, t.parameters) for t in agent.tools if isinstance(t, Tool)]
        settings = getattr(model.unwrapped, "settings", {})
        output = plan.output and plan.output.schema
        self._agent = _digest([model.id, settings, agent.system_prompt, tools, output])
        self._job = ""
        self._reading = anyio.Lock()
        self._seen = Counter[str]()
        self._done: list[bytes] = []

    @classmethod
    def of(cls, agent: Runnable) -> JobThreads | None:
        model = batch_model_of(agent)
        return cls(agent, model) if model is not None and agent.store.durable else None

    async def with_thread(self, given: BatchInput) -> BatchInput:
        if given.key is not None:
            return given
        if not self._job:
            async with self._reading:
                self._job = self._job or await self._model.job_id()
        try:
            parts = [new_messages(given.input), given.thread_id, given.context, given.state]
            digest = _digest([self._job, self._agent, parts])
        except TypeError as error:
            raise TypeError(
                f"This input could not be recognized after a restart: {error}. Give it a "
                "thread_id and a key of its own."
            ) from None
        self._seen[digest] += 1
        key = f"batch-{digest}-{self._seen[digest]}"
        return msgspec.structs.replace(given, thread_id=given.thread_id or key, key=key)

    def note_done(self, given: BatchInput) -> None:
        assert given.key is not None
        self._done.append(row_digest(given.thread_id, given.key))

    async def erase_replies(self) -> None:
        """A row that is done is read from its thread, so the record need keep no second copy."""
        from ..models._batch.record import Record  # SQLite is slow to import.

        try:
            await anyio.to_thread.run_sync(Record(self._model.record).forget_rows, self._done)
        except StoreError as error:
            logger.warning("The replies of finished rows stay in the record. %s", error)


def _digest(value: Any) -> str:
    return sha256(msgspec.json.encode(value, enc_hook=_plain, order="sorted")).hexdigest()[:32]


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else encode_other(value)
