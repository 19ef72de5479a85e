"""Where tallies are kept: a row for each name and period, in a database or in memory."""

from __future__ import annotations

import heapq
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from ._base import Store
from ._database import Database, Steps

Hold = tuple[int, Mapping[str, float]]  # when it lapses, and the amounts

_GRACE = 600  # seconds for which an old period is kept, for a machine whose clock is behind
_SWEPT_AT_ONCE = 100


class Addition(Struct):
    amounts: Mapping[str, float]
    limits: Mapping[str, float]
    now: float
    hold: Hold | None
    release: Hold | None


class TallyRow(Struct):
    totals: dict[str, float] = {}
    holds: dict[int, dict[str, float]] = {}  # by the time at which they lapse

    def after(self, addition: Addition) -> TallyRow | None:
        """The row with the addition, or None if that would pass one of its limits."""
        holds = {lapses: held for lapses, held in self.holds.items() if lapses > addition.now}
        if addition.release and addition.release[0] in holds:
            lapses, amounts = addition.release
            holds[lapses] = _sum(holds[lapses], amounts, -1)
        totals = _sum(self.totals, addition.amounts)
        for unit, limit in addition.limits.items():
            if totals.get(unit, 0) + sum(held.get(unit, 0) for held in holds.values()) > limit:
                return None
        if addition.hold:
            lapses, amounts = addition.hold
            holds[lapses] = _sum(holds.get(lapses, {}), amounts)
        return TallyRow(totals, holds)


def _sum(sums: Mapping[str, float], more: Mapping[str, float], sign: int = 1) -> dict[str, float]:
    """Rounding keeps an amount that was added and taken back from leaving a trace."""
    changed = {unit: round(sums.get(unit, 0) + sign * float(more[unit]), 12) for unit in more}
    return {**sums, **changed}


class TallyRows(ABC):
    @abstractmethod
    async def read_tally(self, id: bytes) -> TallyRow: ...

    @abstractmethod
    async def add_to_tally(self, id: bytes, ends: float | None, addition: Addition) -> bool:
        """Make the addition if it fits, and erase some rows of periods that have ended."""


class _InMemory(TallyRows):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rows: dict[bytes, TallyRow] = {}
        self._ends: list[tuple[float, bytes]] = []  # a heap

    async def read_tally(self, id: bytes) -> TallyRow:
        return TallyRow(dict(self._rows.get(id, TallyRow()).totals))

    async def add_to_tally(self, id: bytes, ends: float | None, addition: Addition) -> bool:
        with self._lock:
            while self._ends and self._ends[0][0] < addition.now:
                del self._rows[heapq.heappop(self._ends)[1]]
            if (row := self._rows.get(id, TallyRow()).after(addition)) is None:
                return False
            if id not in self._rows and ends is not None:
                heapq.heappush(self._ends, (ends, id))
            self._rows[id] = row
            return True


_IN_MEMORY: weakref.WeakKeyDictionary[Store, TallyRows] = weakref.WeakKeyDictionary()


def tally_rows_of(store: Store) -> TallyRows:
    if isinstance(store, TallyRows):
        return store
    return _IN_MEMORY.get(store) or _IN_MEMORY.setdefault(store, _InMemory())


_READ = "SELECT sums FROM enfold_tallies WHERE id = ?"


def read(db: Database, id: bytes) -> TallyRow:
    return _decode(db.execute(_READ, (id,)).fetchone() if db.has_mail else None)


def add(db: Database, id: bytes, ends: float | None, addition: Addition) -> Steps[bool]:
    """Many runs add to one tally, so it is read once for all those in a transaction."""
    is_new = False
    if id not in db.known:
        found = (yield db.execute(_READ, (id,))).fetchone()
        db.known[id], is_new = _decode(found), found is None
    if (row := db.known[id].after(addition)) is None:
        return False
    db.known[id] = row
    db.execute(
        "INSERT INTO enfold_tallies VALUES (?, ?, ?) "
        "ON CONFLICT (id) DO UPDATE SET sums = excluded.sums",
        (id, ends and round((ends + _GRACE) * 1000), msgspec.json.encode(row)),
    )
    if is_new:
        db.execute(
            "DELETE FROM enfold_tallies WHERE id IN (SELECT id FROM enfold_tallies "
            f"WHERE expires < {{now}} AND id <> ? ORDER BY expires LIMIT {_SWEPT_AT_ONCE} "
            "{unlocked})",
            (id,),
        )
    return True


def _decode(found: tuple[bytes] | None) -> TallyRow:
    return msgspec.json.decode(found[0], type=TallyRow) if found else TallyRow()
