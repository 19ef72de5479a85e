"""The "reversible" strategy of `PII`: placeholders for models, and values for tools and users."""

from __future__ import annotations

import os
import re
import secrets
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from enfold import (
    AgentSettings,
    AssistantMessage,
    MiddlewareError,
    OutputSchema,
    Redactor,
    Run,
    RunResult,
)

from ._patterns import PatternDetector
from ._placeholders import OutsidePlaceholders, Placeholders, Vault, state_key
from ._scanning import Detector, Rewriter
from ._text_guard import rewrite_data

if TYPE_CHECKING:
    from ._sealing import Sealer


def _key_from_environment() -> bytes | None:
    return os.environ.get("ENFOLD_SECRET_KEY", "").encode() or None


class Reverser:
    """Serves all runs of one guard. Each run has its `Placeholders` in `run.locals`."""

    def __init__(self, name: str, label: str, key: bytes | None, vault: Vault | None) -> None:
        from ._sealing import Sealer  # `cryptography` is slow to import

        self._name = name
        self._label = label
        self._vault = vault
        self._sealer = Sealer(key or _key_from_environment())
        self._is_key_from_environment = self._sealer.has_key and not key
        self.pattern = rf"\[{label}_[0-9a-f]{{6}}\]"  # of a placeholder
        self._detectors = [PatternDetector(self.pattern, needs=r"\[")]

    def __getstate__(self) -> dict[str, Any]:
        """A key from the environment stays in this process."""
        return vars(self) | {"_sealer": None} if self._is_key_from_environment else vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        from ._sealing import Sealer

        vars(self).update(state)
        if self._is_key_from_environment:
            if (key := _key_from_environment()) is None:
                raise MiddlewareError(
                    f"{self._name} was made with ENFOLD_SECRET_KEY, which this process lacks. Set "
                    "it to the same value here, or pass key= to send it along."
                )
            self._sealer = Sealer(key)

    def __deepcopy__(self, memo: object) -> Reverser:
        return self  # The environment may have changed since it was read.

    def check_store(self, agent: AgentSettings) -> None:
        if agent.store.durable and self._vault is None and not self._sealer.has_key:
            raise MiddlewareError(
                f"{self._name} is reversible and {type(agent.store).__name__} outlasts this "
                "process, so the values need a key to be sealed with. Pass key=, or set "
                "ENFOLD_SECRET_KEY before the guard is made; `openssl rand -hex 32` makes one. "
                "To keep the values elsewhere, pass vault=."
            )

    async def placeholders(self, run: Run) -> Placeholders:
        if self not in run.locals:
            parent, outer = None, run.parent
            while outer is not None:
                parent = parent or outer.locals.get(self)
                if outer.agent is not None and None not in (outer.thread_id, run.thread_id):
                    self.check_store(outer.agent)  # a paused child is stored in its parent's thread
                outer = outer.parent
            placeholders = Placeholders(self._label, self._sealer, self._vault, run, parent)
            await placeholders.load(run)
            run.locals.setdefault(self, placeholders)
        found: Placeholders = run.locals[self]
        await found.catch_up()
        return found

    def hider(
        self, placeholders: Placeholders, detectors: Sequence[Detector], used: dict[str, str]
    ) -> Rewriter:
        if placeholders.revealed.values:
            detectors = [*detectors, placeholders.revealed]
        outside = [OutsidePlaceholders(one, placeholders) for one in detectors]
        return Rewriter(outside, lambda value: placeholders.hide(value, used))

    def sealed(self, answer: Any, run: Run) -> dict[str, str]:
        """An answer is sealed whole, so that it comes back exactly, whatever is in it."""
        for token in run.state.get(state_key(self._label, 0), ())[:1]:
            # This raises under a wrong key, before the answer can close the question.
            self._sealer.open(token)
        return {f"pii_sealed:{self._label}": self._sealer_of_answers(run).seal(answer)}

    def opened(self, stored: Any, run: Run) -> Any:
        if isinstance(stored, dict) and (token := stored.get(f"pii_sealed:{self._label}")):
            return self._sealer_of_answers(run).open(token)
        return stored

    def digest(self, text: str, run: Run) -> str:
        return self._sealer_of_answers(run).digest(text)

    def _sealer_of_answers(self, run: Run) -> Sealer:
        """With a vault and no key, the vault keeps one."""
        if self._vault is None or self._sealer.has_key:
            return self._sealer
        key = self._vault(run).setdefault("key", secrets.token_hex(32))
        return type(self._sealer)(key.encode())

    async def restorer(self, run: Run, *, for_tool: bool = False) -> Rewriter:
        placeholders = await self.placeholders(run)
        return Rewriter(self._detectors, placeholders.reveal if for_tool else placeholders.value_of)

    async def restored(self, result: RunResult[Any], run: Run) -> RunResult[Any]:
        """The result with the values in its output or its questions."""
        is_child = (await self.placeholders(run)).parent is not None
        restorer = await self.restorer(run, for_tool=is_child)
        if result.status == "paused":
            # A child's questions are stored by its parent, so they keep their placeholders.
            if is_child:
                return result
            asked = [
                msgspec.structs.replace(
                    one,
                    payload=await rewrite_data(one.payload, restorer),
                    error=await rewrite_data(one.error, restorer),
                )
                for one in result.interrupts
            ]
            return result.replace(interrupts=asked)
        output_type = run.agent.output_type if run.agent else None
        if output_type is None:
            return result.replace(output=await rewrite_data(result.output, restorer))
        data = msgspec.to_builtins(result.output, enc_hook=_plain)
        if (restored := await rewrite_data(data, restorer)) == data:
            return result
        answer = AssistantMessage(msgspec.json.encode(restored).decode())
        return result.replace(output=OutputSchema(output_type).parse(answer))


class PauseRedactor(Redactor):
    """Stores questions with placeholders, for any new values in them too, and seals answers."""

    def __init__(self, reverser: Reverser, detectors: Sequence[Detector]) -> None:
        self._reverser, self._detectors = reverser, detectors

    def values(self, run: Run) -> dict[str, str]:
        if (placeholders := run.locals.get(self._reverser)) is None:
            return {}
        found: dict[str, str] = (
            placeholders.within(repr(run.tool_call)) if run.tool_call else placeholders.hidden
        )
        return found

    def store_key(self, key: str, run: Run) -> str:
        return self._reverser.digest(key, run) if run.tool_call and self.values(run) else key

    async def store_question(self, data: Any, run: Run) -> Any:
        if (placeholders := run.locals.get(self._reverser)) is None:
            return data
        used: dict[str, str] = {}
        data = await rewrite_data(data, self._reverser.hider(placeholders, self._detectors, used))
        await placeholders.keep(used)
        return data

    async def store_answer(self, answer: Any, run: Run) -> Any:
        return self._reverser.sealed(answer, run)

    def read_answer(self, stored: Any, run: Run) -> Any:
        return self._reverser.opened(stored, run)


def _plain(value: Any) -> Any:
    """The JSON form of a part of an output that msgspec does not know, such as a path."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, re.Pattern):
        return value.pattern
    if hasattr(value, "__fields_set__"):  # a model of pydantic 1
        return value.dict(by_alias=True)
    return [*value] if isinstance(value, deque) else str(value)
