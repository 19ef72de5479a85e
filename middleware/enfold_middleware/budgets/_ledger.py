"""What the limits share: one count for a run and its children, kept with the thread."""

from __future__ import annotations

import time
from collections.abc import Mapping
from datetime import datetime
from functools import cache
from typing import Any, Literal

from enfold import AssistantMessage, Middleware, RejectedError, Run

from .._lineage import owning_run

Per = Literal["run", "thread"]


class LimitError(RejectedError):
    """A run or a thread has reached a limit or a budget. `limit` is the middleware's name.

    If the budget has a period, `resets_at` is the end of that.
    """

    def __init__(self, message: str, *, limit: str = "", resets_at: datetime | None = None) -> None:
        wait = max(0.0, resets_at.timestamp() - time.time()) if resets_at else None
        reason = f"A usage limit has been reached{until(resets_at)}."
        super().__init__(message, status=403, reason=reason, retry_after=wait)
        self.limit, self.resets_at = limit, resets_at


def until(resets_at: datetime | None) -> str:
    return f"; it resets at {resets_at:%Y-%m-%d %H:%M:%S} UTC" if resets_at else ""


class Ledger:
    """What a run and its children have used. On a thread, the state has a copy.

    The run holds its ledger, so the ledger must not hold the run: that cycle would keep the run's
    history in memory until the garbage collector comes by.
    """

    def __init__(self, run: Run, key: str) -> None:
        self._key = key
        self._run_id = None if run.thread_id is None else run.id  # None if nothing is stored
        saved = run.state.get(key, {}) if self._run_id else {}
        resumed = bool(saved) and saved.get("run_id") == self._run_id
        self.used: dict[Per, dict[str, float]] = {
            "run": dict(saved["run"]) if resumed else {},
            "thread": dict(saved.get("thread", ())),
        }
        self.notes: dict[str, Any] = dict(saved["notes"]) if resumed else {}
        self.reserved: dict[str, float] = {}  # by requests in flight
        self._last_copy: object = None  # While the state has this one, nobody else has counted.

    def add(self, amounts: Mapping[str, float], home: Run) -> None:
        """`home` is the run that the ledger was made for."""
        for used in self.used.values():
            for unit, amount in amounts.items():
                used[unit] = used.get(unit, 0) + amount
        if self._run_id is None:
            return
        copy: dict[str, Any] = {
            "run_id": self._run_id,
            "notes": {**self.notes},
            "run": {**self.used["run"]},
            "thread": {**self.used["thread"]},
        }
        saved = home.state.get(self._key)
        if saved is None or saved is self._last_copy or saved.get("run_id") != self._run_id:
            self._last_copy = copy
        else:  # A specialist's limit misses what is used while it is away, and must not undo that.
            for per in self.used:
                for unit, amount in saved[per].items():
                    copy[per][unit] = max(copy[per].get(unit, 0), amount)
        home.keep({self._key: copy})


class Limit(Middleware):
    """The base of the limits. A run and the children that inherit the limit share one ledger."""

    control = True
    _key: str  # the ledger's place in the state

    @property
    def state_schema(self) -> type:  # type: ignore[override]  # It follows from the options.
        """A control declares its keys, so that a cache does not take them for a tool's input."""
        return _schema_with(self._key)

    def _ledger(self, run: Run) -> Ledger:
        ledger: Ledger | None = run.locals.get(self)
        if ledger is None:
            home = owning_run(self, run)
            ledger = Ledger(run, self._key) if home is run else self._ledger(home)
            run.locals[self] = ledger
        return ledger

    def _error(self, problem: str) -> LimitError:
        return LimitError(f"{self.name}: {problem}. Raise the limit, or ask less.", limit=self.name)


@cache
def _schema_with(key: str) -> type:
    return type("LedgerState", (), {"__annotations__": {key: dict[str, Any]}})


def can_end_with_notice(run: Run) -> bool:
    """Whether a notice can be this run's answer. It cannot stand in for a typed one."""
    return run.agent is not None and run.agent.output_type is None


def notice(problem: str) -> AssistantMessage:
    text = f"I stopped before I had finished, because {problem}."
    return AssistantMessage(text, finish_reason="limit")


def call_limits(run_limit: int | None, thread_limit: int | None) -> dict[Per, int]:
    given: dict[Per, int | None] = {"run": run_limit, "thread": thread_limit}
    limits = {per: limit for per, limit in given.items() if limit is not None}
    if not limits:
        raise ValueError("Give run_limit, thread_limit or both.")
    if not all(type(limit) is int and limit >= 0 for limit in limits.values()):
        raise ValueError("run_limit and thread_limit are whole numbers, from 0.")
    if len(limits) == 2 and limits["run"] > limits["thread"]:
        raise ValueError("run_limit is above thread_limit, so it would never apply. Lower it.")
    return limits
